// The backward kernel for any GPU from sm_75, over the transposed plan. A block owns a tile of keys, and takes a step
// for each block of queries that keeps some of them. The weights and the scores' gradients pass through shared memory,
// so that the warps can cut up each product in the way that suits its shape.
#pragma once

#include "backward/differentiate.cuh"
#include "backward/dq_sums.cuh"
#include "plan/transposed.cuh"
#include "portable/products.cuh"
#include "portable/tile_queue.cuh"
#include "store.cuh"

namespace maskl::device {

/// One warp's share of a result. Shares are as square as they can be, which loads the least from shared memory. Where
/// the columns do not divide evenly the last share moves back over its neighbour's, and some warps may have none.
template <i32 all_rows, i32 all_columns, i32 warps>
struct WarpShare {
  static MASKL_INLINE constexpr i32 columns_with(i32 down) {
    return round_up(all_columns, warps / down * product_depth) / (warps / down);
  }
  static MASKL_INLINE constexpr i32 best_warps_down() {
    i32 best = 1;
    for (i32 down = 2; down <= warps && down * warp_rows <= all_rows; down *= 2) {
      if (all_rows / down + columns_with(down) <= all_rows / best + columns_with(best)) best = down;
    }
    return best;
  }
  static constexpr i32 warps_down = best_warps_down();
  static constexpr i32 blocks = all_rows / warps_down / warp_rows;
  static constexpr i32 columns = columns_with(warps_down);
  static constexpr bool is_even = columns * (warps / warps_down) == all_columns;
  using Accumulators = float[blocks][columns / 2];

  i32 first_row;
  i32 first_column;
  i32 repeated;  ///< Its first columns, which are the neighbour's.

  MASKL_INLINE explicit WarpShare(u32 warp)
      : first_row(warp % warps_down * blocks * warp_rows),
        first_column(warp / warps_down * columns),
        repeated(is_even ? 0 : max(first_column + columns - all_columns, 0)) {
    first_column -= repeated;
  }
  MASKL_INLINE bool exists() const { return repeated < columns; }
};

template <class Config, class Mask, class Score>
class PortableBackward {
  using Element = typename Config::Element;
  static constexpr i32 keys = Config::tile_rows;
  static constexpr i32 queries = Config::tile_columns;
  using Keys = SharedTile<Element, keys, Config::head_dim>;
  using Values = SharedTile<Element, keys, Config::value_dim>;
  using Pairs = SharedTile<Element, keys, queries>;
  using PairShare = WarpShare<keys, queries, Config::warps>;
  using KeyShare = WarpShare<keys, Keys::columns, Config::warps>;
  using ValueShare = WarpShare<keys, Values::columns, Config::warps>;
  using QueryShare = WarpShare<queries, Keys::columns, Config::warps>;
  /// A share of the pairs is done in rounds, so that few enough are in registers at once.
  static constexpr i32 round_pairs = Score::is_identity && !Config::dropout ? 1024 : 512;
  static constexpr i32 round_queries = least(PairShare::columns, round_pairs / (PairShare::blocks * warp_rows));
  using Round = float[PairShare::blocks][round_queries / 2];

 public:
  struct Shared {
    Keys k;
    Values v;
    SharedTile<Element, queries, Config::head_dim> q;
    SharedTile<Element, queries, Config::value_dim> d_out;
    Pairs weights, d_scores;  ///< Keys by queries.
    Statistics<queries> statistics;
    TileQueue queue;
  };

  MASKL_INLINE PortableBackward(const BackwardArguments& args, const typename Mask::Data& mask,
                                const typename Score::Data& score, Shared& shared)
      : args_(args), mask_(mask), score_(score), shared_(shared), item_(shared.queue.item), warp_(warp_index()) {}

  MASKL_INLINE void run() {
    if (shared_.queue.tile(0).exists()) {
      const Extent& extent = item_.sequence.q;
      copy<keys>(shared_.k, args_.k, corner_of_keys(0), extent.len - item_.first_row, Config::head_dim);
      copy<keys>(shared_.v, args_.v, corner_of_keys(0), extent.len - item_.first_row, Config::value_dim);
      start_step(shared_.queue.tile(0));
    }
    for (i32 number = 0; shared_.queue.tile(number).exists(); ++number) {
      const QueuedTile& tile = shared_.queue.tile(number);
      wait_for_copies<0>();
      __syncthreads();  // The queries have landed, and everyone has left the last step's pairs.
      if (warp_ == 0) shared_.queue.prepare(args_.plan, number + 1);
      differentiate(tile);
      __syncthreads();  // All the pairs are there.
      accumulate(dv_, ValueShare(warp_), shared_.weights, shared_.d_out);
      accumulate(dk_, KeyShare(warp_), shared_.d_scores, shared_.q);
      __syncthreads();  // Everyone has left the queries.
      if (shared_.queue.tile(number + 1).exists()) start_step(shared_.queue.tile(number + 1));
      add_dq(tile);
    }
    if (args_.work.keeps_order) Turn(args_, item_, warp_).finish();
    store(dv_, ValueShare(warp_), args_.dv, Config::value_dim, 1);
    store(dk_, KeyShare(warp_), args_.dk, Config::head_dim, args_.scale);
  }

 private:
  MASKL_INLINE Corner corner_of_keys(i32 row) const {
    return corner_of(args_.batch.kv, item_.sequence.q, item_.b, item_.kv_head, item_.first_row + row);
  }
  MASKL_INLINE i64 block_of(const QueuedTile& tile) const {
    return query_block<queries>(args_, item_.b, item_.first_head + tile.head, item_.sequence.kv, tile.first_column);
  }

  template <i32 rows, class Tile>
  MASKL_INLINE void copy(Tile& tile, const Strided& tensor, Corner at, i32 existing, i32 columns) const {
    constexpr i32 my_rows = rows / Config::warps;
    at.row += warp_ * my_rows;
    copy_rows<my_rows>(tile, warp_ * my_rows, columns, rows_from<Element>(tensor, at, existing - warp_ * my_rows));
  }

  MASKL_INLINE void start_step(const QueuedTile& tile) const {
    const Extent& extent = item_.sequence.kv;
    const Corner at = corner_of(args_.batch.q, extent, item_.b, item_.first_head + tile.head, tile.first_column);
    const i32 existing = extent.len - tile.first_column;
    const float* statistics = args_.statistics + block_of(tile) * 2 * queries;
    copy<queries>(shared_.q, args_.q, at, existing, Config::head_dim);
    copy<queries>(shared_.d_out, args_.d_out, at, existing, Config::value_dim);
    if (4 * threadIdx.x < 2 * queries) {
      copy_chunk(reinterpret_cast<float*>(&shared_.statistics) + 4 * threadIdx.x, statistics + 4 * threadIdx.x, true);
    }
    commit_copies();
  }

  MASKL_INLINE void differentiate(const QueuedTile& tile) {
    const PairShare share(warp_);
    if (!share.exists()) return;
#pragma unroll 1
    for (i32 first = share.first_column; first < share.first_column + PairShare::columns; first += round_queries) {
      const Context c = context_of(args_.batch, item_.b, item_.first_head + tile.head, item_.sequence);
      const i32 existing_keys = c.sequence.q.len - item_.first_row;
      const bool is_masked = tile.is_partial || existing_keys < keys || tile.first_column + queries > c.sequence.kv.len;
      PairBits bits[PairShare::blocks];
#pragma unroll
      for (i32 block = 0; block < PairShare::blocks; ++block) {
        const i32 row = share.first_row + block * warp_rows;
        bits[block] = {all_lanes, all_lanes};
        if (!is_masked) continue;
        bits[block] = kept_pairs<Transposed<Mask>, round_queries>(args_.plan, mask_, c, item_, tile, {row, first});
        bits[block].keep_rows(existing_keys - row);
      }

      Round scores = {}, d_weights = {};
      add_product<Element, Keys::columns>(scores, rows_of(shared_.k, share.first_row), rows_of(shared_.q, first));
      add_product<Element, Values::columns>(d_weights, rows_of(shared_.v, share.first_row),
                                            rows_of(shared_.d_out, first));
#pragma unroll
      for (i32 block = 0; block < PairShare::blocks; ++block) {
        const i32 row = share.first_row + block * warp_rows;
        const PairsOfWarp pairs{shared_.statistics.shift + first, shared_.statistics.delta + first, bits[block],
                                is_masked};
        differentiate_pairs<Config, Score>(
            args_, score_, {transposed(c), item_.first_row + row, tile.first_column + first}, pairs, scores[block],
            d_weights[block], [&](i32 i, float2 weights, float2 d_scores) {
              const i32 to_row = row + row_in_warp(row_of_accumulator(i));
              const i32 to_column = first + column_of_bit(bit_of_accumulator(i));
              store_two(&shared_.weights.at[to_row][to_column], weights);
              store_two(&shared_.d_scores.at[to_row][to_column], d_scores);
            });
      }
    }
  }

  template <class Share, class Tile>
  static MASKL_INLINE void accumulate(typename Share::Accumulators& sums, Share share, const Pairs& pairs,
                                      const Tile& of_queries) {
    if (!share.exists()) return;
    add_product<Element, queries>(sums, rows_of(pairs, share.first_row), columns_of(of_queries, share.first_column));
  }

  MASKL_INLINE void add_dq(const QueuedTile& tile) const {
    const QueryShare share(warp_);
    if (!share.exists()) return;
    typename QueryShare::Accumulators dq = {};
    add_product<Element, keys>(dq, columns_of(shared_.d_scores, share.first_row),
                               columns_of(shared_.k, share.first_column));
    const Turn turn(args_, item_, warp_);
    const u32 place = Turn::place_of(args_, tile.first_column, tile.head, true);
    if (args_.work.keeps_order) turn.wait(place);
    const i32 end = Keys::columns == Config::head_dim ? QueryShare::columns : Config::head_dim - share.first_column;
#pragma unroll
    for (i32 block = 0; block < QueryShare::blocks; ++block) {
      add_to_sums(sums_at<Config>(args_, block_of(tile), share.first_row + block * warp_rows, share.first_column),
                  dq[block], share.repeated, end);
    }
    if (args_.work.keeps_order) turn.pass(place);
  }

  template <class Share>
  MASKL_INLINE void store(const typename Share::Accumulators& sums, Share share, const Strided& tensor, i32 dim,
                          float factor) const {
#pragma unroll
    for (i32 block = 0; block < Share::blocks; ++block) {
      const i32 row = share.first_row + block * warp_rows;
      Corner at = corner_of_keys(row);
      at.column = share.first_column;
      store_directly<Element>(
          sums[block], {factor, factor},
          {tensor, at, item_.sequence.q.len - item_.first_row - row, share.repeated, dim - at.column});
    }
  }

  const BackwardArguments& args_;
  const typename Mask::Data& mask_;
  const typename Score::Data& score_;
  Shared& shared_;
  const Item& item_;
  const i32 warp_;

  typename KeyShare::Accumulators dk_ = {};
  typename ValueShare::Accumulators dv_ = {};
};

template <class Config, class Mask, class Score>
MASKL_INLINE void backward_kernel(const BackwardArguments& args, const typename Mask::Data& mask,
                                  const typename Score::Data& score) {
  using Block = PortableBackward<Config, Mask, Score>;
  auto& shared = dynamic_shared<typename Block::Shared, Config::shared_bytes>();
  if (shared.queue.template open<true>(args.plan, args.work)) Block(args, mask, score, shared).run();
}

}  // namespace maskl::device
