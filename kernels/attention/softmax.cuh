// The score, the mask and the online softmax, on the part of an mma accumulator that one thread holds.
#pragma once

#include "plan/pair_bits.cuh"

namespace maskl::device {

/// Of the accumulators in [begin, end).
template <i32 count>
MASKL_INLINE void drop_masked(float (&scores)[count], PairBits bits, i32 begin = 0, i32 end = count) {
#pragma unroll
  for (i32 row = 0; row < 2; ++row) {
#pragma unroll
    for (i32 i = begin; i < end; ++i) {
      if (row_of_accumulator(i) == row && !bits.has(row, bit_of_accumulator(i))) scores[i] = -infinity();
    }
  }
}

template <i32 count>
MASKL_INLINE void scale_rows(float (&values)[count], const float (&factors)[2]) {
#pragma unroll
  for (i32 i = 0; i < count; ++i) values[i] *= factors[row_of_accumulator(i)];
}

/// Moves the first `by` values to the back. Registers cannot be indexed, so this is how a loop that is not unrolled
/// gets at its next accumulators. Unrolled over a tile, a long score could take ptxas minutes.
template <i32 by, i32 count>
MASKL_INLINE void rotate(float (&values)[count]) {
  float rotated[count];
#pragma unroll
  for (i32 i = 0; i < count; ++i) rotated[i] = values[(i + by) % count];
#pragma unroll
  for (i32 i = 0; i < count; ++i) values[i] = rotated[i];
}

/// What one unit of the accumulators is worth in logits. Without a score, a positive scale is folded into the exponent.
template <class Score>
MASKL_INLINE float unit_of_scores(float scale) {
  return Score::is_identity && scale > 0 ? scale : 1;
}

MASKL_INLINE float max_over_row(float value) {
  value = fmaxf(value, __shfl_xor_sync(all_lanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(all_lanes, value, 2));
}

MASKL_INLINE float sum_over_row(float value) {
  value += __shfl_xor_sync(all_lanes, value, 1);
  return value + __shfl_xor_sync(all_lanes, value, 2);
}

/// What turns a row's accumulated values into its output, and its log-sum-exp.
struct RowResult {
  float factor;
  float lse;
};

/// `top` is the logit that `total` is relative to. A row that kept nothing gives 0 and -inf.
MASKL_INLINE RowResult finish_row(float top, float total) {
  return {total == 0 ? 0 : fast_reciprocal(total), fmaf(fast_log2(total), ln_2, top)};
}

MASKL_INLINE RowResult with_sink(RowResult result, float sink) {
  const float larger = fmaxf(result.lse, sink);
  const float share = __expf(result.lse - larger);
  const float both = share + __expf(sink - larger);
  return {result.factor * share * fast_reciprocal(both), larger + __logf(both)};
}

MASKL_INLINE RowResult finish_row(float top, float total, float sink) {
  return sink != -infinity() ? with_sink(finish_row(top, total), sink) : finish_row(top, total);
}

/// The state of two rows. Scores are in any unit: `to_log2` times a score is its logit in bits, and is positive.
struct OnlineSoftmax {
  /// A row keeps its reference score until another is this many bits above it, so most tiles rescale nothing.
  static constexpr float headroom = 8;
  /// Beyond this many bits, rounding reference * to_log2 would show in the weights.
  static constexpr float fused_limit = 1024;

  float reference[2];
  float sums[2];  ///< Of this thread's columns alone.
  bool is_far;    ///< Some reference in the warp is beyond fused_limit.

  MASKL_INLINE void reset() {
    reference[0] = reference[1] = -infinity();
    sums[0] = sums[1] = 0;
    is_far = false;
  }

  /// Turns scores into weights. Returns whether, anywhere in the warp, earlier results must be scaled by `factors`.
  template <i32 count>
  MASKL_INLINE bool absorb(float (&scores)[count], float to_log2, float (&factors)[2]) {
    float partial[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (i32 i = 4; i < count; ++i) partial[i % 4] = fmaxf(partial[i % 4], scores[i]);
    const bool moved = follow({fmaxf(partial[0], partial[1]), fmaxf(partial[2], partial[3])}, to_log2, factors);
    float shifts[2];
    find_shifts(scores, to_log2, shifts);
#pragma unroll
    for (i32 i = 0; i < count; ++i) scores[i] = fast_exp2(fmaf(scores[i], to_log2, shifts[row_of_accumulator(i)]));
#pragma unroll
    for (i32 i = 0; i < count; ++i) sums[row_of_accumulator(i)] += scores[i];
    return moved;
  }

  /// Like reset() and then follow(), but for is_far.
  MASKL_INLINE void start(const float (&maxima)[2]) {
#pragma unroll
    for (i32 row = 0; row < 2; ++row) reference[row] = max_over_row(maxima[row]);
    sums[0] = sums[1] = 0;
  }

  MASKL_INLINE void update_is_far(float to_log2) { is_far = uniform(row_is_far(0, to_log2) || row_is_far(1, to_log2)); }

  /// Moves the references that a thread's `maxima` leave too far behind. It returns what absorb() does.
  MASKL_INLINE bool follow(const float (&maxima)[2], float to_log2, float (&factors)[2]) {
    // While both are -inf the difference is NaN, which is not above.
    const auto is_above = [&](float score, i32 row) { return (score - reference[row]) * to_log2 > headroom; };
    if (!__any_sync(all_lanes, is_above(maxima[0], 0) | is_above(maxima[1], 1))) return false;
#pragma unroll
    for (i32 row = 0; row < 2; ++row) {
      const float top = max_over_row(maxima[row]);
      const bool moves = is_above(top, row);
      factors[row] = moves ? fast_exp2((reference[row] - top) * to_log2) : 1;
      if (moves) reference[row] = top;
      sums[row] *= factors[row];
    }
    update_is_far(to_log2);
    return true;
  }

  /// A weight is 2 to the power of score * to_log2 + shift. Where that would round badly, the scores are changed too.
  template <i32 count>
  MASKL_INLINE void find_shifts(float (&scores)[count], float to_log2, float (&shifts)[2]) const {
#pragma unroll
    for (i32 row = 0; row < 2; ++row) shifts[row] = reference[row] == -infinity() ? 0 : -reference[row] * to_log2;
    if (is_far) subtract_far_references(scores, to_log2, shifts);
  }

  /// What find_shifts() gives while is_settled().
  MASKL_INLINE void settled_shifts(float to_log2, float (&shifts)[2]) const {
    shifts[0] = -reference[0] * to_log2;
    shifts[1] = -reference[1] * to_log2;
  }

  /// Whether every reference in the warp is finite, and within fused_limit.
  MASKL_INLINE bool is_settled(float to_log2) const {
    return !__any_sync(all_lanes, fmaxf(fabsf(reference[0]), fabsf(reference[1])) * to_log2 > fused_limit);
  }

 private:
  MASKL_INLINE bool row_is_far(i32 row, float to_log2) const {
    return reference[row] != -infinity() && fabsf(reference[row]) * to_log2 > fused_limit;
  }

  template <i32 count>
  MASKL_INLINE void subtract_far_references(float (&scores)[count], float to_log2, float (&shifts)[2]) const {
    float subtracted[2];
#pragma unroll
    for (i32 row = 0; row < 2; ++row) {
      subtracted[row] = row_is_far(row, to_log2) ? reference[row] : 0;
      if (row_is_far(row, to_log2)) shifts[row] = 0;
    }
#pragma unroll
    for (i32 i = 0; i < count; ++i) scores[i] -= subtracted[row_of_accumulator(i)];
  }
};

/// Weights as the A operand of the product with V: step k takes registers 4 * k to 4 * k + 3.
template <class Element, i32 count>
MASKL_INLINE void pack_weights(const float (&weights)[count], u32 (&packed)[count / 2]) {
#pragma unroll
  for (i32 i = 0; i < count / 2; ++i) packed[i] = pack<Element>(weights[2 * i], weights[2 * i + 1]);
}

}  // namespace maskl::device
