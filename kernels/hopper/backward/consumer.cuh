// A warpgroup that owns 64 keys of an item. Scores are computed transposed, keys by queries, so that the weights and
// their gradients feed dV and dK from registers. dQ needs both warpgroups' score gradients, so it runs one step late:
// that lets the two drift apart, and one's arithmetic fall under the other's products.
#pragma once

#include "backward/dq_sums.cuh"
#include "hopper/backward/storage.cuh"
#include "hopper/tiles.cuh"
#include "plan/transposed.cuh"

namespace maskl::device {

template <class Config, class Mask, class Score>
class BackwardConsumer {
  using Shared = BackwardStorage<Config>;
  using Element = typename Config::Element;
  static constexpr i32 queries = Shared::step_queries;
  static constexpr i32 pairs = queries / 2;  ///< That one thread holds.

 public:
  MASKL_INLINE BackwardConsumer(const BackwardArguments& args, const typename Mask::Data& mask,
                                const typename Score::Data& score, Shared& shared, i32 warp)
      : args_(args), mask_(mask), score_(score), shared_(shared), warp_(warp) {}

  /// The first round's dQ, and all else in the last round, are products of stale data whose results are dropped.
  MASKL_INLINE void run() {
    for (u32 number = 0;; ++number) {
      shared_.queries_loaded.wait(number);
      const u32 flags = uniform(shared_.stream.tile(number).flags);
      const bool stops = (flags & Tile::stop) != 0;
      if (stops && number == 0) break;
      const bool is_first = (flags & Tile::first) != 0;
      const u32 previous_item = item_;
      if (is_first && !stops) shared_.keys_loaded.wait(++item_);
      const bool is_masked =
          !stops && (has_spare_keys() || (flags & (Tile::has_bits | Tile::evaluate | Tile::ragged)) != 0);
      // The last round keeps no pair, so that it adds to no parameter's gradient.
      const u32 whole = stops ? 0 : all_lanes;
      const PairBits bits = is_masked ? bits_of(shared_.stream.tile(number)) : PairBits{whole, whole};

      multiply_scores(number);
      wait_for_products<0>();
      pin(scores_);
      pin(d_weights_);
      differentiate(number, is_masked, bits);
      share_score_gradients(number);

      if (number > 0) shared_.scores_shared.wait(number - 1);
      multiply_gradients(number, previous_item, !is_first);
      wait_for_products<1>();
      pin(dq_);
      if (number > 0) finish_step(number - 1, previous_item, is_first);
      wait_for_products<0>();
      pin(dv_);
      pin(dk_);
      if (stops) break;
      shared_.queries_loaded.release(number);
      if ((flags & Tile::last) != 0) store_item((flags & Tile::blank) != 0);
    }
  }

 private:
  MASKL_INLINE i32 warpgroup() const { return warp_ / warpgroup_warps; }
  MASKL_INLINE i32 first_key(const Item& item) const { return item.first_row + warp_ * warp_rows; }

  /// In the plan's terms, where rows are keys.
  MASKL_INLINE Context context_for(const Item& item, const Tile& tile) const {
    return context_of(args_.batch, item.b, item.first_head + tile.head_in_item(), item.sequence);
  }

  /// Whether some of this warp's rows lie past the sequence's end.
  MASKL_INLINE bool has_spare_keys() const {
    const Item& item = shared_.stream.item(item_);
    return uniform(first_key(item) + warp_rows > item.sequence.q.len);
  }

  MASKL_INLINE PairBits bits_of(const Tile& tile) const {
    const Item& item = shared_.stream.item(item_);
    const Extent &keys = item.sequence.q, &columns = item.sequence.kv;
    PairBits bits{all_lanes, all_lanes};
    if (!Mask::keeps_all && uniform(tile.is(Tile::evaluate))) {
      bits = evaluate_pairs<Transposed<Mask>, 1, queries>(
          mask_, context_for(item, tile), {keys.offset + first_key(item), keys.offset + keys.len - 1},
          {columns.offset + tile.first_column, columns.offset + columns.len - 1});
    }
    const u32* stored =
        args_.plan.bits + (static_cast<i64>(tile.slot) * tile_keys + warp_ * warp_rows) * words_per_query;
    const u32 existing = bits_below(columns.len - tile.first_column);
#pragma unroll
    for (i32 row = 0; row < 2; ++row) {
      if (tile.is(Tile::has_bits)) bits.rows[row] = __ldg(stored + row * warp_size + lane_index());
      bits.rows[row] &= existing;
    }
    bits.keep_rows(keys.len - first_key(item));
    return bits;
  }

  MASKL_INLINE void multiply_scores(u32 number) {
    const u32 my_rows = warpgroup() * warpgroup_rows * slab_row_bytes;
    const SharedMatrix<tile_keys> k(shared_address(shared_.k[item_ % 2]) + my_rows);
    const SharedMatrix<tile_keys> v(shared_address(shared_.v[item_ % 2]) + my_rows);
    const SharedMatrix<queries> q(shared_address(shared_.q[number % Config::stages]));
    const SharedMatrix<queries> d_out(shared_address(shared_.d_out[number % Config::stages]));
    begin_products();
#pragma unroll
    for (i32 step = 0; step < steps_for(Config::head_dim); ++step) {
      multiply<Element, false>(scores_, k.columns(step), q.columns(step), step > 0);
    }
#pragma unroll
    for (i32 step = 0; step < steps_for(Config::value_dim); ++step) {
      multiply<Element, false>(d_weights_, v.columns(step), d_out.columns(step), step > 0);
    }
    commit_products();
  }

  /// Turns scores into weights, and the weights' gradients into the scores'.
  MASKL_INLINE void differentiate(u32 number, bool is_masked, PairBits bits) {
    const Item& item = shared_.stream.item(item_);
    const Tile& tile = shared_.stream.tile(number);
    const Statistics<queries>& statistics = shared_.statistics[number % Config::stages];
    differentiate_pairs<Config, Score>(args_, score_,
                                       {transposed(context_for(item, tile)), first_key(item), tile.first_column},
                                       {statistics.shift, statistics.delta, bits, is_masked}, scores_, d_weights_,
                                       [&](i32 i, float2 weights, float2 d_scores) {
                                         weights_[i / 2] = pack<Element>(weights.x, weights.y);
                                         d_scores_[i / 2] = pack<Element>(d_scores.x, d_scores.y);
                                       });
  }

  MASKL_INLINE void share_score_gradients(u32 number) {
    Barrier& filled = shared_.scores_shared.acquire(number);
    stage_rows<tile_keys, queries>(shared_address(shared_.d_scores[number % 2]) + warp_ * warp_rows * slab_row_bytes,
                                   [&](i32 i) { return d_scores_[i]; });
    if (elected()) filled.arrive();
  }

  MASKL_INLINE void multiply_gradients(u32 number, u32 previous_item, bool adds) {
    const u32 my_slab = warpgroup() * tile_keys * slab_row_bytes;
    const SharedMatrix<tile_keys> d_scores(shared_address(shared_.d_scores[(number - 1) % 2]) +
                                           (queries > slab_columns ? my_slab : 0));
    const SharedMatrix<tile_keys> k(shared_address(shared_.k[previous_item % 2]) + (Shared::slabs > 1 ? my_slab : 0));
    const SharedMatrix<queries> q(shared_address(shared_.q[number % Config::stages]));
    const SharedMatrix<queries> d_out(shared_address(shared_.d_out[number % Config::stages]));
    pin(weights_);
    pin(d_scores_);
    begin_products();
#pragma unroll
    for (i32 step = 0; step < tile_keys / product_depth; ++step) {
      multiply<Element, true>(dq_, d_scores.row_band(step), k.row_band(step), step > 0);
    }
    commit_products();
    multiply_down<Element>(dv_, weights_, d_out, adds);
    multiply_down<Element>(dk_, d_scores_, q, adds);
    commit_products();
  }

  /// With two slabs a warpgroup has half the dims of the step's dQ, and with one half its queries.
  MASKL_INLINE void add_dq(const Item& item, const Tile& tile) const {
    const bool is_ordered = args_.work.keeps_order;
    const auto place = [&] {
      return Turn::place_of(args_, tile.first_column, tile.head_in_item(), args_.plan.grid.heads > 1);
    };
    if (!tile.is(Tile::blank)) {
      if (is_ordered) Turn(args_, item, warp_).wait(place());
      const i64 block = query_block<queries>(args_, item.b, item.first_head + tile.head_in_item(), item.sequence.kv,
                                             tile.first_column);
      const i32 row = (Shared::slabs > 1 ? warp_ % warpgroup_warps : warp_) * warp_rows;
      const i32 column = Shared::slabs > 1 ? warpgroup() * slab_columns : 0;
      const bool is_whole = Config::head_dim == Shared::slabs * slab_columns;
      add_to_sums(sums_at<Config>(args_, block, row, column), dq_, 0,
                  is_whole ? slab_columns : Config::head_dim - column);
    }
    if (!is_ordered) return;
    if (tile.is(Tile::last)) {
      Turn(args_, item, warp_).finish();
    } else {
      Turn(args_, item, warp_).pass(place());
    }
  }

  MASKL_INLINE void finish_step(u32 number, u32 item, bool ended_item) {
    shared_.scores_shared.release(number);
    add_dq(shared_.stream.item(item), shared_.stream.tile(number));
    if (!ended_item) return;
    wait_for_store_sources();
    __syncwarp();
    shared_.keys_loaded.release(item);
  }

  MASKL_INLINE void store_item(bool is_blank) {
    if (is_blank) {
#pragma unroll
      for (float& sum : dv_) sum = 0;
#pragma unroll
      for (float& sum : dk_) sum = 0;
    }
    const Item& item = shared_.stream.item(item_);
    const Corner at = corner_of(args_.batch.kv, item.sequence.q, item.b, item.kv_head, first_key(item));
    const i32 count = item.sequence.q.len - first_key(item);
    const char* staging = shared_.v[item_ % 2] + warp_ * warp_rows * slab_row_bytes;
    store_rows<Element, tile_keys>(dv_, {1, 1}, staging, args_.dv_map, {args_.dv, at, count, 0, Config::value_dim});
    store_rows<Element, tile_keys>(dk_, {args_.scale, args_.scale}, staging, args_.dk_map,
                                   {args_.dk, at, count, 0, Config::head_dim});
  }

  const BackwardArguments& args_;
  const typename Mask::Data& mask_;
  const typename Score::Data& score_;
  Shared& shared_;
  const i32 warp_;

  u32 item_ = ~0U;
  float scores_[pairs];
  float d_weights_[pairs];
  u32 weights_[pairs / 2];
  u32 d_scores_[pairs / 2];
  float dq_[accumulators_for(slab_columns)];
  float dk_[accumulators_for(Config::head_dim)];
  float dv_[accumulators_for(Config::value_dim)];
};

}  // namespace maskl::device
