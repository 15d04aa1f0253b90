// A warpgroup that owns 64 keys of an item. Scores are computed transposed, keys by queries, so that the weights and
// their gradients feed dV and dK from registers. dQ needs both warpgroups' score gradients, so it runs one step late:
// that lets the two drift apart, and one's arithmetic fall under the other's products.
#pragma once

#include "dropout_pattern.cuh"
#include "hopper/backward/dq_sums.cuh"
#include "hopper/tiles.cuh"
#include "language/gradients.cuh"
#include "plan/transposed.cuh"
#include "softmax.cuh"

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
      const u32 flags = __shfl_sync(all_lanes, shared_.stream.tile(number).flags, 0);
      const bool stops = (flags & Tile::stop) != 0;
      const bool is_first = (flags & Tile::first) != 0;
      const u32 previous_item = item_;
      if (is_first && !stops) open_item();
      const bool is_masked =
          !stops && (has_spare_keys_ || (flags & (Tile::has_bits | Tile::evaluate | Tile::ragged)) != 0);
      const PairBits bits = is_masked ? bits_of(shared_.stream.tile(number)) : PairBits{all_lanes, all_lanes};

      multiply_scores(number);
      wait_for_products<0>();
      pin(scores_);
      pin(d_weights_);
      differentiate(number, stops, is_masked, bits);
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

  MASKL_INLINE void open_item() {
    shared_.keys_loaded.wait(++item_);
    const Item& item = shared_.stream.item(item_);
    has_spare_keys_ = __any_sync(all_lanes, first_key(item) + warp_rows > item.sequence.q.len);
  }

  MASKL_INLINE PairBits bits_of(const Tile& tile) const {
    const Item& item = shared_.stream.item(item_);
    const Extent &keys = item.sequence.q, &columns = item.sequence.kv;
    PairBits bits{all_lanes, all_lanes};
    if (!Mask::keeps_all && __any_sync(all_lanes, tile.is(Tile::evaluate))) {
      bits = evaluate_pairs<Transposed<Mask>, 1>(
          mask_, context_for(item, tile), {keys.offset + first_key(item), keys.offset + keys.len - 1},
          {columns.offset + tile.first_column, columns.offset + columns.len - 1});
    }
    const u32* stored =
        args_.plan.bits + (static_cast<i64>(tile.slot) * tile_keys + warp_ * warp_rows) * words_per_query;
    const u32 existing = bits_below(columns.len - tile.first_column);
#pragma unroll
    for (i32 row = 0; row < 2; ++row) {
      if (tile.is(Tile::has_bits)) bits.rows[row] = __ldg(stored + row * warp_size + lane_index());
      bits.rows[row] &= first_key(item) + row_in_warp(row) < keys.len ? existing : 0;
    }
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
    for (i32 step = 0; step < Config::head_dim / product_depth; ++step) {
      multiply<Element, false>(scores_, k.columns(step), q.columns(step), step > 0);
    }
#pragma unroll
    for (i32 step = 0; step < Config::head_dim / product_depth; ++step) {
      multiply<Element, false>(d_weights_, v.columns(step), d_out.columns(step), step > 0);
    }
    commit_products();
  }

  /// Turns scores into weights, and the weights' gradients into the scores'.
  MASKL_INLINE void differentiate(u32 number, bool stops, bool is_masked, PairBits bits) {
    const auto& statistics = shared_.statistics[number % Config::stages];
    if constexpr (Score::is_identity && !Config::dropout) {
#pragma unroll
      for (i32 i = 0; i < pairs; ++i)
        scores_[i] = fmaf(scores_[i], args_.scale * log2_e, of_column(statistics.shift, i));
      if (is_masked) drop_masked(scores_, bits);
#pragma unroll
      for (i32 i = 0; i < pairs; ++i) {
        scores_[i] = fast_exp2(scores_[i]);
        d_weights_[i] = scores_[i] * (d_weights_[i] - of_column(statistics.delta, i));
      }
    } else if (!stops) {
      differentiate_score(shared_.stream.tile(number), statistics, bits);
    }
    pack_weights<Element>(scores_, weights_);
    pack_weights<Element>(d_weights_, d_scores_);
  }

  /// Reads two columns at once, which the compiler shares between the four accumulators that use them.
  static MASKL_INLINE float of_column(const float* values, i32 i) {
    const float2 both = *reinterpret_cast<const float2*>(values + column_of_bit(bit_of_accumulator(i) & ~1));
    return i % 2 == 0 ? both.x : both.y;
  }

  MASKL_INLINE void differentiate_score(const Tile& tile, const typename Shared::Statistics& statistics,
                                        PairBits bits) {
    const Item& item = shared_.stream.item(item_);
    const Context c = transposed(context_for(item, tile));
    const auto head = Score::head(score_, c);
    const i32 kv = c.sequence.kv.offset + first_key(item);
    const typename Score::Key keys[2] = {Score::key(score_, c, head, kv + row_in_warp(0)),
                                         Score::key(score_, c, head, kv + row_in_warp(1))};
    const DropoutPattern<Config::dropout> pattern(args_.dropout, c);
    const u32 key_words[2] = {pattern.key(kv + row_in_warp(0)), pattern.key(kv + row_in_warp(1))};
    GradientRun runs[Score::reads > 0 ? Score::reads : 1];
#pragma unroll
    for (i32 bit = 0; bit < pairs / 2; ++bit) {
      const i32 q = c.sequence.q.offset + tile.first_column + column_of_bit(bit);
      const auto query = Score::query(score_, c, head, q);
#pragma unroll
      for (i32 row = 0; row < 2; ++row) {
        const i32 i = accumulator_of(row, bit);
        const auto score = Score::derive(score_, c, head, query, keys[row], scores_[i] * args_.scale);
        const float shift = of_column(statistics.shift, i);
        const float exponent = Score::is_identity ? fmaf(score.value, log2_e, shift) : (score.value + shift) * log2_e;
        const float weight = fast_exp2((bits.rows[row] >> bit & 1) != 0 ? exponent : -infinity());
        const float factor = pattern.factor(pattern.query(q), key_words[row]);
        const float d_score = weight * (d_weights_[i] * factor - of_column(statistics.delta, i));
        // Where a pair has no weight, its derivatives may be NaN.
        const auto chained = [&](float derivative) { return weight == 0 ? 0 : d_score * derivative; };
        scores_[i] = weight * factor;
        d_weights_[i] = Score::has_constant_slope ? d_score * score.by_score : chained(score.by_score);
#pragma unroll
        for (i32 read = 0; read < Score::reads; ++read)
          runs[read].add(score.of[read].gradient, chained(score.of[read].by_read));
      }
    }
#pragma unroll
    for (i32 read = 0; read < Score::reads; ++read) runs[read].finish();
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
#pragma unroll
    for (i32 step = 0; step < queries / product_depth; ++step) {
      multiply<Element, true>(dv_, &weights_[4 * step], d_out.row_band(step), adds || step > 0);
    }
#pragma unroll
    for (i32 step = 0; step < queries / product_depth; ++step) {
      multiply<Element, true>(dk_, &d_scores_[4 * step], q.row_band(step), adds || step > 0);
    }
    commit_products();
  }

  MASKL_INLINE void finish_step(u32 number, u32 item, bool ended_item) {
    shared_.scores_shared.release(number);
    add_dq<queries>(args_, shared_.stream.item(item), shared_.stream.tile(number), warp_, dq_);
    if (!ended_item) return;
    wait_for_store_sources();
    __syncwarp();
    shared_.keys_loaded.release(item);
  }

  MASKL_INLINE void store_item(bool is_blank) {
    if (is_blank) {
#pragma unroll
      for (i32 i = 0; i < Config::head_dim / 2; ++i) dv_[i] = dk_[i] = 0;
    }
    const Item& item = shared_.stream.item(item_);
    const Corner at = corner_of(args_.batch.kv, item.sequence.q, item.b, item.kv_head, first_key(item));
    const i32 count = item.sequence.q.len - first_key(item);
    const char* staging = shared_.v[item_ % 2] + warp_ * warp_rows * slab_row_bytes;
    store_rows<Element, tile_keys>(dv_, {1, 1}, staging, {args_.dv_map, args_.dv, at, count});
    store_rows<Element, tile_keys>(dk_, {args_.scale, args_.scale}, staging, {args_.dk_map, args_.dk, at, count});
  }

  const BackwardArguments& args_;
  const typename Mask::Data& mask_;
  const typename Score::Data& score_;
  Shared& shared_;
  const i32 warp_;

  u32 item_ = ~0U;
  bool has_spare_keys_ = false;  ///< Some of this warp's rows lie past the sequence's end.
  float scores_[pairs];
  float d_weights_[pairs];
  u32 weights_[pairs / 2];
  u32 d_scores_[pairs / 2];
  float dq_[4 * dq_groups];
  float dk_[Config::head_dim / 2];
  float dv_[Config::head_dim / 2];
};

}  // namespace maskl::device
