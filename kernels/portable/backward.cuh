// The backward kernel for any GPU from sm_75, over the transposed plan. A block owns a tile of keys, and takes a step
// for each block of queries that keeps some of them. The weights and the scores' gradients pass through shared memory,
// so that the warps can cut up each product in the way that suits its shape.
#pragma once

#include "attention/backward/differentiate.cuh"
#include "attention/backward/dq_sums.cuh"
#include "attention/backward/items.cuh"
#include "attention/backward/turns.cuh"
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
  struct Claimed {
    TileQueue queue;
    const Element *first_q, *first_d_out;  ///< Of the sequence, for the item's first head.
    i64 first_block;
    u32* turn_to_pass;
  };
  struct Shared {
    Keys k;
    Values v;
    SharedTile<Element, queries, Config::head_dim> q;
    SharedTile<Element, queries, Config::value_dim> d_out;
    Pairs weights, d_scores;  ///< Keys by queries.
    StatisticsFor<Config> statistics;
    Claimed claimed[Config::block_items];
  };

  MASKL_INLINE PortableBackward(const BackwardArguments& args, const typename Mask::Data& mask,
                                const typename Score::Data& score, Shared& shared, Claimed& claimed)
      : args_(args),
        mask_(mask),
        score_(score),
        shared_(shared),
        claimed_(claimed),
        item_(claimed.queue.item),
        warp_(warp_index()) {}

  MASKL_INLINE void run() {
    if (uniform(tile_of(0).exists())) {
      const i32 existing = item_.sequence.kv.len - item_.first_row;
      const Corner at = corner_of_keys();
      copy<keys>(shared_.k, Config::head_dim, args_.k, at, row_of<Element>(args_.k, at, 0), 0, existing);
      copy<keys>(shared_.v, Config::value_dim, args_.v, at, row_of<Element>(args_.v, at, 0), 0, existing);
      start_step(tile_of(0));
      for (u32 step = 0; take_step(step);) ++step;
    }
    if (args_.work.keeps_order) {
      __syncthreads();
      pass_turn();
    }
    store(dv_, ValueShare(warp_), args_.dv_parts, Config::value_dim, 1);
    store(dk_, KeyShare(warp_), args_.dk_parts, Config::head_dim, args_.scale);
  }

 private:
  /// What follows from warp_ is worked out before the steps, and a loop over items leaves no registers for that.
  MASKL_INLINE i32 fresh_warp() const { return Config::block_items > 1 ? warp_index() : warp_; }
  MASKL_INLINE Corner corner_of_keys() const {
    return corner_of(args_.batch.kv, item_.sequence.kv, item_.b, item_.kv_head, item_.first_row);
  }
  MASKL_INLINE const QueuedTile& tile_of(u32 step) const { return claimed_.queue.tile(step); }
  MASKL_INLINE i64 block_of(const QueuedTile& tile) const {
    return claimed_.first_block +
           (tile.head * args_.query_blocks.slots + static_cast<u32>(tile.first_column) / queries);
  }

  /// Returns whether another follows.
  MASKL_INLINE bool take_step(u32 step) {
    wait_for_copies<0>();
    __syncthreads();  // The queries have landed, and everyone has left the last step's pairs.
    if (warp_ == 0) claimed_.queue.prepare(args_.plan, step + 1);
    if (args_.work.keeps_order) pass_turn();
    differentiate(tile_of(step));
    __syncthreads();  // All the pairs are there.
    const bool has_more = uniform(tile_of(step + 1).exists());
    const i32 keepers = shared_.statistics.keepers;
    accumulate(dv_, ValueShare(warp_), shared_.weights, shared_.d_out);
    accumulate(dk_, KeyShare(warp_), shared_.d_scores, shared_.q);
    if (args_.work.keeps_order) await_turn(tile_of(step));
    __syncthreads();  // Everyone has left the queries.
    if (has_more) start_step(tile_of(step + 1));
    add_dq(tile_of(step), uniform(keepers == 1));
    return has_more;
  }

  /// `origin` is the row at `at`.
  template <i32 rows, class Tile>
  MASKL_INLINE void copy(Tile& tile, i32 columns, const Strided& tensor, Corner at, const Element* origin, i32 first,
                         i32 end) const {
    constexpr i32 my_rows = rows / Config::warps;
    const i32 mine = first + warp_ * my_rows;
    if constexpr (rows_are_ordered) {
      at.row += mine;
      copy_rows<my_rows>(tile, warp_ * my_rows, columns, ordered_rows_from<Element>(tensor, at, end - mine));
    } else {
      copy_rows<my_rows>(tile, warp_ * my_rows, columns, rows_from(origin, tensor, mine, end));
    }
  }

  MASKL_INLINE void start_step(const QueuedTile& tile) const {
    const u32 head = tile.head;
    const i32 end = item_.sequence.q.len;
    const float* statistics = statistics_of<Config>(args_, block_of(tile)).shift;
    const Corner at{0, 0, item_.first_head + static_cast<i32>(head), item_.b};
    copy<queries>(shared_.q, Config::head_dim, args_.q, at, claimed_.first_q + head * args_.q.head_stride,
                  tile.first_column, end);
    copy<queries>(shared_.d_out, Config::value_dim, args_.d_out, at,
                  claimed_.first_d_out + head * args_.d_out.head_stride, tile.first_column, end);
    if (threadIdx.x < sizeof(shared_.statistics) / chunk_bytes) {
      copy_chunk(reinterpret_cast<float*>(&shared_.statistics) + 4 * threadIdx.x, statistics + 4 * threadIdx.x, true);
    }
    commit_copies();
  }

  MASKL_INLINE void differentiate(const QueuedTile& tile) {
    const PairShare share(fresh_warp());
    if (!share.exists()) return;
    const bool keys_overhang = item_.first_row + keys > item_.sequence.kv.len;
    const bool queries_overhang = tile.first_column + queries > item_.sequence.q.len;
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
      bits[block] =
          kept_pairs<Transposed<Mask>, round_queries>(args_.plan, mask_, transposed(c), item_, tile, {row, first});
      bits[block].keep_rows(c.sequence.kv.len - item_.first_row - row);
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
      differentiate_pairs<Config, Score>(args_, score_, {c, item_.first_row + row, tile.first_column + first}, pairs,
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

  /// In the deterministic mode, the last warp waits and signals for all.
  MASKL_INLINE void await_turn(const QueuedTile& tile) const {
    if (warp_ != Config::warps - 1) return;
    Turn turn(args_, item_, item_.first_head + tile.head, static_cast<u32>(tile.first_column) / queries, block_of(tile),
              shared_.statistics.keepers);
    while (!turn.has_come()) turn.look();
    claimed_.turn_to_pass = turn.counter();
  }
  MASKL_INLINE void pass_turn() const {
    if (warp_ == Config::warps - 1) Turn::pass(lane_index() == 0 ? claimed_.turn_to_pass : nullptr);
  }

  /// A block of queries that no other key tile keeps needs no sums.
  MASKL_INLINE void add_dq(const QueuedTile& tile, bool is_alone) const {
    constexpr i32 round_blocks = QueryShare::blocks * QueryShare::columns <= 128 ? QueryShare::blocks : 1;
    const QueryShare share(fresh_warp());
    if (!share.exists()) return;
    const i32 end = Keys::columns == Config::head_dim ? QueryShare::columns : Config::head_dim - share.first_column;
    const i32 rows = item_.sequence.q.len - tile.first_column;
#pragma unroll 1
    for (i32 round = 0; round < QueryShare::blocks / round_blocks; ++round) {
      const i32 first_row = share.first_row + round * round_blocks * warp_rows;
      float dq[round_blocks][QueryShare::columns / 2] = {};
      add_product<Element, keys>(dq, columns_of(shared_.d_scores, first_row),
                                 columns_of(shared_.k, share.first_column));
#pragma unroll
      for (i32 block = 0; block < round_blocks; ++block) {
        const i32 row = first_row + block * warp_rows;
        if (uniform(row >= rows)) break;
        if (is_alone) {
          store_directly<Element>(dq[block], {args_.scale, args_.scale},
                                  query_rows_of(args_, item_.b, item_.first_head + tile.head, item_.sequence.q,
                                                tile.first_column + row, share.first_column, share.repeated, end));
        } else {
          add_to_sums(sums_at<Config>(args_, block_of(tile), row, share.first_column), dq[block], share.repeated, end);
        }
      }
    }
  }

  template <class Share>
  MASKL_INLINE void store(const typename Share::Accumulators& sums, Share share, const Strided& tensor, i32 dim,
                          float factor) const {
#pragma unroll
    for (i32 block = 0; block < Share::blocks; ++block) {
      RowsOut out = key_rows_of(args_, item_, tensor, share.first_row + block * warp_rows, dim - share.first_column);
      out.at.column = share.first_column;
      out.begin = share.repeated;
      store_directly<Element>(sums[block], {factor, factor}, out);
    }
  }

  const BackwardArguments& args_;
  const typename Mask::Data& mask_;
  const typename Score::Data& score_;
  Shared& shared_;
  Claimed& claimed_;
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
  const i32 items = Config::block_items > 1 ? args.block_items : 1;
  const i32 warp = warp_index();
  auto& mine = shared.claimed[Config::block_items > 1 ? warp : 0];
  const auto locate = [&](const Item& item) {
    const Extent& queries = item.sequence.q;
    const Corner at = corner_of(args.batch.q, queries, item.b, item.first_head, 0);
    mine.first_q = row_of<typename Config::Element>(args.q, at, 0);
    mine.first_d_out = row_of<typename Config::Element>(args.d_out, at, 0);
    mine.first_block = query_block<Config::tile_columns>(args, item.b, item.first_head, queries, 0);
    mine.turn_to_pass = nullptr;
  };
  const auto claim = [&](Item& item) {
    // Items that wait for earlier ones must know that those have started.
    const u32 ticket = args.work.keeps_order ? draw_ticket(args.work, tickets_of(args)) : blockIdx.x * items + warp;
    return items == 1 || ticket < tickets_of(args) ? claim_keys(args, ticket, item) : Claim{};
  };
  if (args.parts > 1) let_next_kernel_start();
  wait_for_previous_kernel();
  // Finding an item takes one warp almost half as long as a step takes them all, so they find several side by side.
  if (warp < items) mine.queue.open(args.plan, args.work.heads_per_item, claim, locate);
#pragma unroll 1
  for (i32 number = 0; number < items; ++number) {
    __syncthreads();  // The items are known, and everyone has left the last one's keys.
    if (shared.claimed[number].queue.has_item()) Block(args, mask, score, shared, shared.claimed[number]).run();
  }
}

}  // namespace maskl::device
