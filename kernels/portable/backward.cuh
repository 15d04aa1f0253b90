// The backward kernel for any GPU from sm_75, over the transposed plan. A block owns a tile of keys, and takes a step
// for each block of queries that keeps some of them. The weights and the scores' gradients pass through shared memory,
// so that the warps can cut up each product in the way that suits its shape.
#pragma once

#include "attention/backward/differentiate.cuh"
#include "attention/backward/dq_sums.cuh"
#include "attention/store.cuh"
#include "plan/transposed.cuh"
#include "portable/products.cuh"
#include "portable/tile_queue.cuh"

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
  static constexpr bool is_plain = Score::is_identity && !Config::dropout;
  /// A share of the pairs is done in rounds, so that few enough are in registers at once.
  static constexpr i32 round_pairs = is_plain ? 1024 : 512;
  static constexpr i32 round_queries = least(PairShare::columns, round_pairs / (PairShare::blocks * warp_rows));
  using Round = float[PairShare::blocks][round_queries / 2];

 public:
  struct Shared {
    Keys k;
    Values v;
    SharedTile<Element, queries, Config::head_dim> q;
    SharedTile<Element, queries, Config::value_dim> d_out;
    Pairs weights, d_scores;  ///< Keys by queries.
    StatisticsFor<Config> statistics;
    TileQueue queue;
    const Element *first_q, *first_d_out;  ///< Of the sequence, for the item's first head.
    i64 first_block;
  };

  MASKL_INLINE PortableBackward(const BackwardArguments& args, const typename Mask::Data& mask,
                                const typename Score::Data& score, Shared& shared)
      : args_(args), mask_(mask), score_(score), shared_(shared), item_(shared.queue.item), warp_(warp_index()) {}

  MASKL_INLINE void run() {
    if (uniform(tile_of(0).exists())) {
      const i32 existing = item_.sequence.q.len - item_.first_row;
      copy<keys>(shared_.k, Config::head_dim, args_.k, row_of<Element>(args_.k, corner_of_keys(0), 0), 0, existing);
      copy<keys>(shared_.v, Config::value_dim, args_.v, row_of<Element>(args_.v, corner_of_keys(0), 0), 0, existing);
      start_step(tile_of(0));
      for (u32 step = 0; take_step(step);) ++step;
    }
    if (args_.work.keeps_order) Turn(args_, item_, warp_).finish();
    store(dv_, ValueShare(warp_), args_.dv, Config::value_dim, 1);
    store(dk_, KeyShare(warp_), args_.dk, Config::head_dim, args_.scale);
  }

 private:
  MASKL_INLINE Corner corner_of_keys(i32 row) const {
    return corner_of(args_.batch.kv, item_.sequence.q, item_.b, item_.kv_head, item_.first_row + row);
  }
  MASKL_INLINE const QueuedTile& tile_of(u32 step) const { return shared_.queue.tile(step); }
  MASKL_INLINE i64 block_of(const QueuedTile& tile) const {
    return shared_.first_block + (tile.head * args_.query_blocks.slots + static_cast<u32>(tile.first_column) / queries);
  }

  /// Returns whether another follows.
  MASKL_INLINE bool take_step(u32 step) {
    wait_for_copies<0>();
    __syncthreads();  // The queries have landed, and everyone has left the last step's pairs.
    if (warp_ == 0) shared_.queue.prepare(args_.plan, step + 1);
    differentiate(tile_of(step));
    __syncthreads();  // All the pairs are there.
    const bool has_more = uniform(tile_of(step + 1).exists());
    accumulate(dv_, ValueShare(warp_), shared_.weights, shared_.d_out);
    accumulate(dk_, KeyShare(warp_), shared_.d_scores, shared_.q);
    __syncthreads();  // Everyone has left the queries.
    if (has_more) start_step(tile_of(step + 1));
    add_dq(tile_of(step));
    return has_more;
  }

  template <i32 rows, class Tile>
  MASKL_INLINE void copy(Tile& tile, i32 columns, const Strided& tensor, const Element* origin, i32 first,
                         i32 end) const {
    constexpr i32 my_rows = rows / Config::warps;
    copy_rows<my_rows>(tile, warp_ * my_rows, columns, rows_from(origin, tensor, first + warp_ * my_rows, end));
  }

  MASKL_INLINE void start_step(const QueuedTile& tile) const {
    const u32 head = tile.head;
    const i32 end = item_.sequence.kv.len;
    const float* statistics = statistics_of<Config>(args_, block_of(tile)).shift;
    copy<queries>(shared_.q, Config::head_dim, args_.q, shared_.first_q + head * args_.q.head_stride, tile.first_column,
                  end);
    copy<queries>(shared_.d_out, Config::value_dim, args_.d_out, shared_.first_d_out + head * args_.d_out.head_stride,
                  tile.first_column, end);
    if (threadIdx.x < sizeof(shared_.statistics) / chunk_bytes) {
      copy_chunk(reinterpret_cast<float*>(&shared_.statistics) + 4 * threadIdx.x, statistics + 4 * threadIdx.x, true);
    }
    commit_copies();
  }

  MASKL_INLINE void differentiate(const QueuedTile& tile) {
    const PairShare share(warp_);
    if (!share.exists()) return;
    const bool keys_overhang = item_.first_row + keys > item_.sequence.q.len;
    const bool queries_overhang = tile.first_column + queries > item_.sequence.kv.len;
    const bool is_masked = uniform(tile.is_partial || keys_overhang || queries_overhang);
    // With no branch among them, the weights are worked out while products run. Only short code is worth repeating.
    if (is_plain && has_tensor_cores<Element> && !is_masked) {
#pragma unroll
      for (i32 first = 0; first < PairShare::columns; first += round_queries) {
        take_round(tile, share.first_row, share.first_column + first, false);
      }
      return;
    }
#pragma unroll 1
    for (i32 first = 0; first < PairShare::columns; first += round_queries) {
      take_round(tile, share.first_row, share.first_column + first, is_masked);
    }
  }

  MASKL_INLINE void take_round(const QueuedTile& tile, i32 first_row, i32 first, bool is_masked) {
    const Context c = context_of(args_.batch, item_.b, item_.first_head + tile.head, item_.sequence);
    PairBits bits[PairShare::blocks];
#pragma unroll
    for (i32 block = 0; block < PairShare::blocks; ++block) {
      const i32 row = first_row + block * warp_rows;
      bits[block] = {all_lanes, all_lanes};
      if (!is_masked) continue;
      bits[block] = kept_pairs<Transposed<Mask>, round_queries>(args_.plan, mask_, c, item_, tile, {row, first});
      bits[block].keep_rows(c.sequence.q.len - item_.first_row - row);
    }

    Round scores = {}, d_weights = {};
    add_product<Element, Keys::columns>(scores, rows_of(shared_.k, first_row), rows_of(shared_.q, first));
    add_product<Element, Values::columns>(d_weights, rows_of(shared_.v, first_row), rows_of(shared_.d_out, first));
#pragma unroll
    for (i32 block = 0; block < PairShare::blocks; ++block) {
      const i32 row = first_row + block * warp_rows;
      const PairsOfWarp pairs{shared_.statistics.shift + first,
                              shared_.statistics.delta + first,
                              shared_.statistics.residues(first),
                              shared_.statistics.has_residues(),
                              bits[block],
                              is_masked};
      differentiate_pairs<Config, Score>(args_, score_,
                                         {transposed(c), item_.first_row + row, tile.first_column + first}, pairs,
                                         scores[block], d_weights[block], [&](i32 i, float2 weights, float2 d_scores) {
                                           scores[block][i] = weights.x, scores[block][i + 1] = weights.y;
                                           d_weights[block][i] = d_scores.x, d_weights[block][i + 1] = d_scores.y;
                                         });
    }
    // Only now, because each read of the statistics would have to wait for the stores before it.
    store_pairs(scores, shared_.weights, first_row, first);
    store_pairs(d_weights, shared_.d_scores, first_row, first);
  }

  static MASKL_INLINE void store_pairs(const Round& values, Pairs& to, i32 first_row, i32 first_column) {
#pragma unroll
    for (i32 block = 0; block < PairShare::blocks; ++block) {
#pragma unroll
      for (i32 i = 0; i < round_queries / 2; i += 2) {
        const i32 row = first_row + block * warp_rows + row_in_warp(row_of_accumulator(i));
        store_two(&to.at[row][first_column + column_of_bit(bit_of_accumulator(i))],
                  {values[block][i], values[block][i + 1]});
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
    const auto place = [&] { return Turn::place_of(args_, tile.first_column, tile.head, true); };
    if (args_.work.keeps_order) Turn(args_, item_, warp_).wait(place());
    const i32 end = Keys::columns == Config::head_dim ? QueryShare::columns : Config::head_dim - share.first_column;
    float* sums = sums_at<Config>(args_, block_of(tile), share.first_row, share.first_column);
#pragma unroll
    for (i32 block = 0; block < QueryShare::blocks; ++block) {
      add_to_sums(sums + block * warp_rows * Config::head_dim, dq[block], share.repeated, end);
    }
    if (args_.work.keeps_order) Turn(args_, item_, warp_).pass(place());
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
  auto& shared = pinned_shared<typename Block::Shared, Config::shared_bytes>();
  const auto locate = [&](const Item& item) {
    const Extent& queries = item.sequence.kv;
    const Corner at = corner_of(args.batch.q, queries, item.b, item.first_head, 0);
    shared.first_q = row_of<typename Config::Element>(args.q, at, 0);
    shared.first_d_out = row_of<typename Config::Element>(args.d_out, at, 0);
    shared.first_block = query_block<Config::tile_columns>(args, item.b, item.first_head, queries, 0);
  };
  if (shared.queue.template open<true>(args.plan, args.work, locate)) Block(args, mask, score, shared).run();
}

}  // namespace maskl::device
