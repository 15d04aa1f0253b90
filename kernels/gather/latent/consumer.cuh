// A warpgroup that holds half of the output's columns, which is all that its registers can. The two score alternate
// steps and hand each other the softmax and the weights, so no score is computed twice, and one's products hide the
// other's exponentials.
#pragma once

#include "gather/latent/storage.cuh"
#include "gather/rows.cuh"

namespace maskl::device {

template <class Config, class Lists, class Score>
class LatentConsumer {
  using Shared = LatentStorage<Config>;
  using Element = typename Config::Element;
  using Rows = GatheredRows<Config, Score, SegmentRows<Lists>>;
  using Tile = SharedMatrix<Shared::side>;
  static constexpr i32 keys = Config::tile_columns;
  static constexpr i32 half_columns = Config::value_dim / 2;
  static constexpr i32 half_steps = half_columns / product_depth;
  /// Keys without a tail tend to have values of their own, which land too late for the usual order. See own_step().
  static constexpr bool takes_over_late = Config::head_dim == Config::value_dim;

 public:
  MASKL_INLINE LatentConsumer(const GatherArguments& args, const typename Score::Data& score, Shared& shared, i32 warp)
      : args_(args), score_(score), shared_(shared), me_(warp / warpgroup_warps), warp_(warp % warpgroup_warps) {}

  MASKL_INLINE void run() {
    Segments<Config> segments(args_);
    u32 first_step = 0, opened = 0;
    for (Segment segment; segments.next(segment); first_step += segment.steps, ++opened) {
      const SegmentRows<Lists> where(args_.plan, segment, warp_);
      const Rows rows(args_, score_, where);
      softmax_.reset();
#pragma unroll
      for (float& each : out_) each = 0;
      shared_.q_filled.wait(opened % 2);

      i32 i = static_cast<i32>((first_step ^ me_) % 2);
      if (i >= segment.steps) shared_.q_freed.arrive_as_warp();
#pragma unroll 1
      for (; i < segment.steps; i += 2) own_step(rows, first_step + i, i > 0, i + 2 >= segment.steps);
      if (i == segment.steps) {
        take_over(rows, first_step + i - 1);
        finish_values<0>(first_step + i - 1);
      }
      rows.template store<false, may_drop_pairs<Lists>>(rows.weights_of(softmax_), out_, me_ * half_columns,
                                                        half_columns);
    }
  }

 private:
  MASKL_INLINE i32 thread() const { return warp_ * warp_size + lane_index(); }
  MASKL_INLINE BufferHalf& my_half(u32 step) const { return shared_.halves[step % 2][leading_half(args_, step) ^ me_]; }

  /// The other consumer's weights come between the halves of the keys: they are ready by then, their buffer is needed
  /// back, and the second half has only just been copied. Taken over late, they run beside the softmax.
  MASKL_INLINE void own_step(const Rows& rows, u32 step, bool follows_another, bool is_my_last) {
    const u32 parity = parity_of_keys(args_, step);
    const u32 leading = leading_half(args_, step);
    BufferHalf* halves = shared_.halves[me_];
    float scores[keys / 2];
    halves[0].filled.wait(parity);
    multiply_keys<half_steps, true>(scores, leading * Shared::half_slabs);
    if (!takes_over_late && follows_another) take_over(rows, step - 1);
    multiply_keys<steps_for(Config::head_dim) - 2 * half_steps>(scores, 2 * Shared::half_slabs);
    if constexpr (!takes_over_late) finish_values<1>(step - 1, follows_another);
    halves[1].filled.wait(parity);
    multiply_keys<half_steps>(scores, (leading ^ 1) * Shared::half_slabs);

    const StepNotes<Config>& notes = shared_.notes[me_];
    const PairBits bits = rows.template kept_pairs<keys / chunk_keys>(notes, 0);
    const bool is_masked = uniform((bits.rows[0] & bits.rows[1]) != low_bits(keys / QuadLayout::row_lanes));
    if (takes_over_late && follows_another) {
      take_over(rows, step - 1);
      wait_for_products<1>();
    } else {
      wait_for_products<0>();
    }
    pin(scores);
    if (is_my_last) shared_.q_freed.arrive_as_warp();
    if (args_.values_apart) halves[1].freed.arrive_as_warp();
    rows.apply_score(notes, 0, scores);
    if (is_masked) drop_masked(scores, bits);
    float factors[2];
    const bool moved = softmax_.absorb(scores, rows.to_log2(), factors);
    rows.apply_dropout(notes, 0, scores);
    u32 weights[keys / 4];
    pack_weights<Element>(scores, weights);
    hand_over(weights);
    if constexpr (takes_over_late) finish_values<0>(step - 1, follows_another);
    if (args_.values_apart) halves[0].freed.arrive_as_warp();
    if (moved) scale_rows(out_, factors);
    multiply_values(step, weights);
    finish_values<0>(step);
  }

  template <i32 steps, bool is_first = false>
  MASKL_INLINE void multiply_keys(float (&scores)[keys / 2], u32 first_slab) const {
    const Tile queries(shared_address(shared_.q) + first_slab * Shared::slab_bytes);
    const Tile tile(shared_address(shared_.keys[me_]) + first_slab * Shared::slab_bytes);
    begin_products();
#pragma unroll
    for (i32 i = 0; i < steps; ++i) {
      multiply<Element, Product::a_bt, keys / 2>(scores, queries.columns(i), tile.columns(i), !is_first || i > 0);
    }
    commit_products();
  }

  MASKL_INLINE void multiply_values(u32 step, u32 (&weights)[keys / 4]) {
    if (args_.values_apart) my_half(step).filled.wait(parity_of_values);
    const Tile values(shared_address(shared_.keys[step % 2]) + me_ * Shared::half_slabs * Shared::slab_bytes);
    pin(out_);
    pin(weights);
    begin_products();
    multiply_down<Element>(out_, weights, values, true);
    commit_products();
  }

  template <i32 still_running>
  MASKL_INLINE void finish_values(u32 step, bool were_multiplied = true) {
    wait_for_products<still_running>();
    pin(out_);
    my_half(step).freed.arrive_as_warp(were_multiplied);
  }

  MASKL_INLINE void hand_over(const u32 (&weights)[keys / 4]) const {
#pragma unroll
    for (i32 i = 0; i < keys / product_depth; ++i) {
      shared_.weights[i][thread()] = {weights[4 * i], weights[4 * i + 1], weights[4 * i + 2], weights[4 * i + 3]};
    }
    shared_.sums[thread()] = {softmax_.sums[0], softmax_.sums[1]};
    shared_.references[thread() / QuadLayout::row_lanes] = {softmax_.reference[0], softmax_.reference[1]};
    shared_.handed_over[warp_].arrive_as_warp();
  }

  /// Carries on from the other consumer's softmax, and starts to multiply its weights.
  MASKL_INLINE void take_over(const Rows& rows, u32 step) {
    shared_.handed_over[warp_].wait(me_ ^ 1);
    const float2 references = shared_.references[thread() / QuadLayout::row_lanes];
    const float2 sums = shared_.sums[thread()];
    u32 weights[keys / 4];
#pragma unroll
    for (i32 i = 0; i < keys / product_depth; ++i) {
      const uint4 four = shared_.weights[i][thread()];
      weights[4 * i] = four.x, weights[4 * i + 1] = four.y, weights[4 * i + 2] = four.z, weights[4 * i + 3] = four.w;
    }
    softmax_.sums[0] = sums.x;
    softmax_.sums[1] = sums.y;
    float(&mine)[2] = softmax_.reference;
    // synccheck wants a warpgroup's warps to wait for their products at the same places.
    if (is_sanitized || uniform(references.x != mine[0] || references.y != mine[1])) {
      // ptxas lets no accumulator change while any product runs.
      wait_for_products<0>();
      pin(out_);
      const auto factor = [&](float from, float to) {
        return from != to ? fast_exp2((from - to) * rows.to_log2()) : 1;
      };
      scale_rows(out_, {factor(mine[0], references.x), factor(mine[1], references.y)});
      mine[0] = references.x;
      mine[1] = references.y;
      softmax_.update_is_far(rows.to_log2());
    }
    multiply_values(step, weights);
  }

  const GatherArguments& args_;
  const typename Score::Data& score_;
  Shared& shared_;
  const u32 me_;
  const i32 warp_;

  OnlineSoftmax softmax_;
  float out_[half_columns / 2];
};

}  // namespace maskl::device
