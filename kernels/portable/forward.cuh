// The forward kernel for any GPU from sm_75. A block takes one item, and goes through each of its tiles in steps. K and
// V have one buffer each: V is copied while the scores are multiplied, and the next K while the values are.
#pragma once

#include "attention/forward_rows.cuh"
#include "attention/key_rows.cuh"
#include "attention/lane.cuh"
#include "attention/store.cuh"
#include "portable/products.cuh"
#include "portable/tile_queue.cuh"

namespace maskl::device {

template <class Config, class Mask, class Score>
class PortableForward {
  using Element = typename Config::Element;
  using Stored = typename Config::Stored;
  static constexpr i32 step_keys = Config::tile_columns;
  static constexpr i32 steps_per_tile = tile_keys / step_keys;
  static constexpr i32 my_rows = Config::tile_rows / Config::warps;
  static constexpr i32 blocks = my_rows / warp_rows;
  using Queries = SharedTile<Element, Config::tile_rows, Config::head_dim>;
  using Values = SharedTile<Element, step_keys, Config::value_part>;
  using Scores = float[blocks][step_keys / 2];

 public:
  struct Shared {
    Queries q;
    SharedTile<Element, Config::splits_queries ? Config::tile_rows : 1, Config::splits_queries ? Config::head_dim : 1>
        crossed_q;
    SharedTile<Element, step_keys, Config::head_dim> k;
    Values v;
    TileQueue queue;
    /// Of each warp's rows, in a tile that may be several heads of fewer queries. Registers have no room for them.
    struct {
      i32 head, row;
    } places[Config::warps];
    const Stored *first_k, *first_v;  ///< The sequence's first rows, unless they are in pages.

    MASKL_INLINE void place_warps(i32 queries) {
      const i32 warp = static_cast<i32>(threadIdx.x);
      if (warp < Config::warps) places[warp] = {warp * my_rows / queries, warp * my_rows % queries};
    }
  };

  MASKL_INLINE PortableForward(const ForwardArguments& args, const typename Mask::Data& mask,
                               const typename Score::Data& score, Shared& shared)
      : args_(args), mask_(mask), score_(score), shared_(shared), item_(shared.queue.item), warp_(warp_index()) {}

  MASKL_INLINE void run() {
#pragma unroll
    for (i32 block = 0; block < blocks; ++block) {
      softmax_[block].reset();
      row_scores_[block].open(score_, context(), first_row(block));
    }
    if (uniform(tile_of(0).exists())) attend();
    store();
  }

 private:
  MASKL_INLINE i32 head_in_tile() const { return shared_.places[warp_].head; }
  MASKL_INLINE i32 row_in_tile() const { return shared_.places[warp_].row; }
  MASKL_INLINE Context context() const {
    return context_of(args_.plan.grid.batch, item_.b, item_.first_head + head_in_tile(), item_.sequence);
  }
  MASKL_INLINE i32 first_row(i32 block) const { return item_.first_row + row_in_tile() + block * warp_rows; }
  MASKL_INLINE Corner corner_of_rows(i32 block) const {
    return corner_of(args_.plan.grid.batch.q, item_.sequence.q, item_.b, context().h, first_row(block));
  }

  /// Steps go from the last key to the first, as tiles do.
  MASKL_INLINE const QueuedTile& tile_of(u32 step) const { return shared_.queue.tile(step / steps_per_tile); }
  static MASKL_INLINE i32 key_in_tile(u32 step) { return (steps_per_tile - 1 - step % steps_per_tile) * step_keys; }
  MASKL_INLINE i32 first_key(u32 step) const { return tile_of(step).first_column + key_in_tile(step); }

  MASKL_INLINE void attend() {
    // Only the first tile can overhang the sequence.
    u32 step = uniform(max(tile_of(0).first_column + tile_keys - item_.sequence.kv.len, 0) / step_keys);
    copy_queries();
    copy_keys(step);
    if constexpr (Config::splits_queries) split_queries();
    for (bool has_more = true; has_more; ++step) {
      const bool overhangs = first_key(step) + step_keys > item_.sequence.kv.len;
      const bool is_masked = uniform(tile_of(step).is_partial || overhangs);
      const bool keeps_any = !is_masked || find_kept_pairs(step);
      wait_for_copies<0>();
      __syncthreads();  // K has landed, and everyone has left V.
      copy_values(step);
      if (warp_ == 0 && key_in_tile(step) == 0) shared_.queue.prepare(args_.plan, (step + 1) / steps_per_tile);

      Scores scores;
      if (keeps_any) compute_scores(step, is_masked, scores);
      wait_for_copies<0>();
      __syncthreads();  // V has landed, and everyone has left K.
      has_more = uniform(tile_of(step + 1).exists());
      if (has_more) copy_keys(step + 1);
      if (!keeps_any) continue;
      weigh(step, scores);
      add_product<Element, step_keys>(out_, as_factor<Element>(scores), columns_of(shared_.v, 0));
    }
  }

  MASKL_INLINE void copy_queries() const {
    if constexpr (rows_are_ordered) {
      return copy_rows<my_rows>(
          shared_.q, warp_ * my_rows, Config::head_dim,
          ordered_rows_from<Element>(args_.q, corner_of_rows(0), item_.sequence.q.len - first_row(0)));
    }
    copy_rows<my_rows>(shared_.q, warp_ * my_rows, Config::head_dim,
                       rows_from(row_of<typename Config::Query>(args_.q, corner_of_rows(0), 0), args_.q, 0,
                                 item_.sequence.q.len - first_row(0)));
  }
  /// A warp's own rows, which it alone reads.
  MASKL_INLINE void split_queries() const {
    wait_for_copies<0>();
    __syncwarp();
#pragma unroll 4
    for (i32 i = lane_index(); i < my_rows * Queries::columns; i += warp_size) {
      const i32 row = warp_ * my_rows + i / Queries::columns, column = i % Queries::columns;
      float& value = shared_.q.at[row][column];
      shared_.crossed_q.at[row][column] = __uint_as_float(crossed_parts<true>(value));
      value = tf32_part(value);
    }
  }
  MASKL_INLINE auto queries() const {
    const auto rows = rows_of(shared_.q, warp_ * my_rows);
    if constexpr (Config::splits_queries) {
      return SplitFactor<Queries>{rows, rows_of(shared_.crossed_q, warp_ * my_rows)};
    } else {
      return rows;
    }
  }

  MASKL_INLINE void copy_keys(u32 step) const { copy(shared_.k, args_.k, shared_.first_k, step, 0, Config::head_dim); }
  MASKL_INLINE void copy_values(u32 step) const {
    copy(shared_.v, args_.v, shared_.first_v, step, first_value_column<Config>(), used_value_columns<Config>());
  }

  template <class Tile>
  MASKL_INLINE void copy(Tile& tile, const Strided& tensor, const Stored* origin, u32 step, i32 first_column,
                         i32 columns) const {
    constexpr i32 rows = step_keys / Config::warps;
    const i32 first = first_key(step) + warp_ * rows;
    const Extent& keys = item_.sequence.kv;
    if constexpr (Config::paged) {
      static_assert(rows <= warp_size);
      const KeyRows<true> paged{args_.pages, args_.plan.grid.batch.kv};
      const KeyRow key = paged.find(item_.b, keys, first + Lane().index % rows);
      const Stored* found = paged.template address<Stored>(tensor, key, item_.kv_head);
      copy_rows<rows>(tile, warp_ * rows, columns, rows_found(found != nullptr ? found + first_column : nullptr));
    } else if constexpr (rows_are_ordered) {
      copy_rows<rows>(
          tile, warp_ * rows, columns,
          ordered_rows_from<Stored>(tensor, {first_column, first, item_.kv_head, item_.b}, keys.len - first));
    } else {
      copy_rows<rows>(tile, warp_ * rows, columns, rows_from(origin + first_column, tensor, first, keys.len));
    }
    commit_copies();
  }

  /// Registers have no room for a thread's bits while the scores are multiplied, so they wait in the padding of Q.
  MASKL_INLINE PairBits& bits_of(i32 block) const {
    Element* padding = &shared_.q.at[warp_ * my_rows + block * warp_rows + lane_index() / 2][Queries::columns];
    return reinterpret_cast<PairBits*>(padding)[lane_index() % 2];
  }

  /// Returns whether the warp keeps any.
  MASKL_INLINE bool find_kept_pairs(u32 step) const {
    u32 kept = 0;
#pragma unroll
    for (i32 block = 0; block < blocks; ++block) {
      const PairBits found = kept_pairs<Mask, step_keys>(args_.plan, mask_, context(), item_, tile_of(step),
                                                         {row_in_tile() + block * warp_rows, key_in_tile(step)});
      bits_of(block) = found;
      kept |= found.rows[0] | found.rows[1];
    }
    return __any_sync(all_lanes, kept != 0);
  }

  MASKL_INLINE float scale() const { return scale_for<Config>(args_, item_.b, item_.kv_head); }

  MASKL_INLINE void compute_scores(u32 step, bool is_masked, Scores& scores) const {
    clear(scores);
    add_product<Element, Queries::columns>(scores, queries(), rows_of(shared_.k, 0));
    if (Score::is_identity && !is_masked && scale() > 0) return;
#pragma unroll
    for (i32 block = 0; block < blocks; ++block) {
      row_scores_[block].apply(score_, context(), first_row(block), first_key(step), scale(), scores[block]);
      if (is_masked) drop_masked(scores[block], bits_of(block));
    }
  }

  MASKL_INLINE void weigh(u32 step, Scores& scores) {
#pragma unroll
    for (i32 block = 0; block < blocks; ++block) {
      const float to_log2 = unit_of_scores<Score>(scale()) * log2_e;
      // Long steps and pages leave no register to keep it in.
      if constexpr (step_keys > 64 || (Config::paged && blocks > 1)) softmax_[block].update_is_far(to_log2);
      float factors[2];
      if (softmax_[block].absorb(scores[block], to_log2, factors)) scale_rows(out_[block], factors);
    }
    if constexpr (Config::dropout) {
#pragma unroll
      for (i32 block = 0; block < blocks; ++block) {
        apply_dropout(args_.dropout, context(), first_row(block), first_key(step), scores[block]);
      }
    }
  }

  MASKL_INLINE void store() const {
#pragma unroll
    for (i32 block = 0; block < blocks; ++block) {
      Corner at = corner_of_rows(block);
      const i32 rows = item_.sequence.q.len - first_row(block);
      const bool stores_weights = first_value_column<Config>() == 0;
      if constexpr (!Mask::keeps_all) report_non_finite(args_.results, out_[block]);
      if (uniform(item_.is_part)) {
        const PartialRows<Config> partial{args_.partials, item_.ticket, warp_ * my_rows + block * warp_rows, rows};
        if (stores_weights) partial.store_weights(softmax_[block], unit_of_scores<Score>(scale()));
        partial.store_values(out_[block]);
        continue;
      }
      const FinishedRows finished = finish_rows<Config, Score>(args_, item_.b, at.head, item_.kv_head, softmax_[block]);
      if (stores_weights) finished.store_lse(args_.results.lse, at, rows);
      at.column = first_value_column<Config>();
      store_directly<Element>(out_[block], finished.factors,
                              {args_.results.out, at, rows, 0, used_value_columns<Config>()});
    }
  }

  const ForwardArguments& args_;
  const typename Mask::Data& mask_;
  const typename Score::Data& score_;
  Shared& shared_;
  const Item& item_;
  const i32 warp_;

  RowScores<Score> row_scores_[blocks];
  OnlineSoftmax softmax_[blocks];
  float out_[blocks][Values::columns / 2] = {};
};

template <class Config, class Mask, class Score>
MASKL_INLINE void forward_kernel(const ForwardArguments& args, const typename Mask::Data& mask,
                                 const typename Score::Data& score) {
  using Block = PortableForward<Config, Mask, Score>;
  auto& shared = pinned_shared<typename Block::Shared, Config::shared_bytes>();
  let_next_kernel_start();
  shared.place_warps(args.plan.grid.rows.size);
  const auto locate = [&](const Item& item) {
    const Corner at = corner_of(args.plan.grid.batch.kv, item.sequence.kv, item.b, item.kv_head, 0);
    shared.first_k = row_of<typename Config::Stored>(args.k, at, 0);
    shared.first_v = row_of<typename Config::Stored>(args.v, at, 0);
  };
  const auto claim = [&](Item& item) {
    const u32 part_tickets = part_tickets_of(args.plan, args.work);
    if (uniform(blockIdx.x >= part_tickets + args.work.items)) return Claim{};
    return Claim{claim_item<false>(args.plan, args.work, blockIdx.x, part_tickets, item)};
  };
  if (warp_index() == 0) shared.queue.open(args.plan, 1, claim, locate);
  __syncthreads();
  if (shared.queue.has_item()) Block(args, mask, score, shared).run();
}

}  // namespace maskl::device
