// Finds a block's steps and copies their operands. Its warps are the first of the block.
#pragma once

#include "tables/storage.cuh"

namespace maskl::device {

template <class Config, class Mask, class Score>
class TableLoader {
  using Shared = TableStorage<Config>;
  using Stage = typename Shared::Stage;
  using Element = typename Config::Element;
  static constexpr i32 threads = Shared::loading_warps * warp_size;
  static constexpr i32 chunks = Shared::chunks;
  static_assert(Config::tile_rows <= threads);

  struct OfBackward {
    static constexpr i32 tile_columns = Config::statistics_queries;
    static constexpr bool has_score = true;
  };

 public:
  MASKL_INLINE TableLoader(const BackwardArguments& args, const TableArguments& tables,
                           const typename Score::Data& score, Shared& shared)
      : args_(args), tables_(tables), score_(score), shared_(shared), tile_(shared.run.first_tile) {}

  /// Whether there is another unit. Its entries of the table then start for L2.
  MASKL_INLINE bool find_next() {
    const TableRun& run = shared_.run;
    while (unit_ == steps_ * chunks && tile_ < run.end_tile && run.readers > 0) find_steps();
    if (unit_ == steps_ * chunks) return false;
    const u32 number = unit_ / chunks;
    if (stores_gradient<Config> && unit_ % chunks == 0 &&
        (number == 0 || shared_.steps[number - 1].tile != shared_.steps[number].tile))
      prefetch(shared_.steps[number].tile);
    return true;
  }

  /// Starts the copies of that unit, or else marks the end.
  MASKL_INLINE void fill(Stage& stage, bool exists) {
    if (!exists) {
      if (threadIdx.x == 0) stage.step = {.tile = shared_.run.end_tile};
      return;
    }
    const i32 number = static_cast<i32>(unit_ / chunks), chunk = static_cast<i32>(unit_ % chunks);
    ++unit_;
    const TableStep& step = shared_.steps[number];
    const Batch& batch = args_.batch;
    __builtin_assume(step.b >= 0 && step.h >= 0 && step.kv_head >= 0);
    const Rows keys{corner_of(batch.kv, step.sequence.kv, step.b, step.kv_head, 0), step.first_key,
                    step.sequence.kv.len};
    copy<Config::head_dim, true>(stage.k, args_.k, keys, chunk);
    copy<Config::value_dim, true>(stage.v, args_.v, keys, chunk);
    if (!has_queries_already(number)) {
      const Rows queries{corner_of(batch.q, step.sequence.q, step.b, step.h, 0), step.first_query, step.sequence.q.len};
      copy<Config::head_dim, false>(stage.q, args_.q, queries, chunk);
      copy<Config::value_dim, false>(stage.d_out, args_.d_out, queries, chunk);
      if (chunk == chunks - 1) copy_statistics(stage, step);
    }
    if (threadIdx.x == 0) {
      TableStep given = step;
      given.keeps_the_same = number > 0 && has_same_mask(step, shared_.steps[number - 1]);
      stage.step = given;
    }
  }

 private:
  static MASKL_INLINE void wait_for_loaders() { wait_at_barrier<threads>(1); }

  /// Each thread tries one candidate. They go by tile, then reader, then way to wrap.
  MASKL_INLINE void find_steps() {
    const TableRun& run = shared_.run;
    const u32 of_tile = run.readers * run.wraps, mine = candidate_ + threadIdx.x;
    const i32 tile = tile_ + static_cast<i32>(mine / of_tile), warp = warp_index();
    TableStep step;
    const bool is_step =
        tile < run.end_tile && find_step<Config, Mask, Score>(args_, score_, run, tile, mine % of_tile, step);
    tile_ += static_cast<i32>((candidate_ + threads) / of_tile);
    candidate_ = (candidate_ + threads) % of_tile;

    const u32 found = __ballot_sync(all_lanes, is_step);
    if (lane_index() == 0) shared_.steps_of_warp[warp] = __popc(found);
    wait_for_loaders();  // Also, all have left the earlier steps.
    const i32 of_warp = lane_index() < Shared::loading_warps ? shared_.steps_of_warp[lane_index()] : 0;
    const i32 before = warp_sum(lane_index() < warp ? of_warp : 0);
    if (is_step) shared_.steps[before + __popc(found & low_bits(lane_index()))] = step;
    wait_for_loaders();
    steps_ = warp_sum(of_warp);
    unit_ = 0;
  }

  MASKL_INLINE void prefetch(i32 tile) const {
    constexpr i32 line_keys = 128 / sizeof(typename Score::Lookup::Entry);
    const i32 row = warp_index() * square_tokens;
    if (row >= Config::tile_rows) return;
#pragma unroll 1
    for (i32 column = 0; column < Config::tile_columns; column += line_keys) {
      typename SquareOf<Config, Score>::Type(args_, tables_, score_, shared_.run, shared_.run.first_row + row,
                                             tile * Config::tile_columns + column)
          .prefetch();
    }
  }

  MASKL_INLINE bool has_same_mask(const TableStep& step, const TableStep& other) const {
    const Grid& grid = args_.plan.grid;
    return (grid.sequences == 1 || step.b == other.b) && (grid.heads == 1 || step.h == other.h) &&
           step.first_query == other.first_query && step.first_key == other.first_key;
  }

  /// Whether the step that last had this one's stages had the same, as along a row that one head reads.
  MASKL_INLINE bool has_queries_already(i32 number) const {
    constexpr i32 behind = Config::stages / chunks;
    if (Config::stages % chunks != 0 || number < behind) return false;
    const TableStep &step = shared_.steps[number], &earlier = shared_.steps[number - behind];
    return step.b == earlier.b && step.h == earlier.h && step.first_query == earlier.first_query;
  }

  struct Rows {
    Corner of_sequence;
    i32 first;
    i32 len;
  };

  template <i32 dim, bool of_keys, class Tile>
  static MASKL_INLINE void copy(Tile& tile, const Strided& tensor, const Rows& rows, i32 chunk) {
    constexpr u32 row_pieces = Tile::columns / Tile::chunk_columns;
    constexpr u32 pieces = (of_keys ? Config::tile_columns : Config::tile_rows) * row_pieces;
    if (chunk * Tile::columns >= dim) return;
#pragma unroll 4
    for (u32 first = 0; first < pieces; first += threads) {
      const u32 piece = first + threadIdx.x;
      if (pieces % threads != 0 && piece >= pieces) break;
      const u32 row = piece / row_pieces, column = piece % row_pieces * Tile::chunk_columns;
      const u32 token = rows.first + row, from_column = chunk * Tile::columns + column;
      const bool exists = token < static_cast<u32>(rows.len) && (dim % Tile::columns == 0 || from_column < dim);
      Corner at = rows.of_sequence;
      at.row += static_cast<i32>(min(token, rows.len - 1U));
      __builtin_assume(at.row >= 0);
      copy_chunk(&tile.at[of_keys ? row_of_key(row) : row][column], row_of<Element>(tensor, at, 0) + from_column,
                 exists);
    }
  }

  MASKL_INLINE void copy_statistics(Stage& stage, const TableStep& step) const {
    constexpr u32 size = OfBackward::tile_columns;
    if (threadIdx.x >= Config::tile_rows) return;
    const u32 query = nearest_position({0, step.sequence.q.len, 0}, step.first_query + static_cast<i32>(threadIdx.x));
    const auto& statistics =
        statistics_of<OfBackward>(args_, query_block<size>(args_, step.b, step.h, step.sequence.q, query));
    copy_float(stage.shifts + threadIdx.x, statistics.shift + query % size);
    copy_float(stage.deltas + threadIdx.x, statistics.delta + query % size);
    copy_float(stage.residues + threadIdx.x, statistics.residues(query % size));
  }

  const BackwardArguments& args_;
  const TableArguments& tables_;
  const typename Score::Data& score_;
  Shared& shared_;

  i32 tile_;           ///< Of the next candidate,
  u32 candidate_ = 0;  ///< and its number there.
  u32 steps_ = 0;      ///< That were last found.
  u32 unit_ = 0;       ///< The next of theirs.
};

}  // namespace maskl::device
