// Turns a warp's scores into the packed weights of its next product, in chunks of 32 keys. A chunk takes the place of
// the previous tile's as soon as that one's product is done, so the scores outlive their exponentials. That lets most
// tiles skip the search for maxima: they keep the old references, and start again if a sum shows that one was too low.
#pragma once

#include "hopper/wgmma.cuh"
#include "softmax.cuh"

namespace maskl::device {

template <class Element, i32 keys>
class TileWeights {
  static constexpr i32 chunk_keys = 32;
  static constexpr i32 chunk_scores = chunk_keys / 2;
  static constexpr i32 chunk_bits = chunk_keys / words_per_query;
  /// A thread's weights can pass this only if one of them is beyond the headroom. It also keeps each within f16.
  static constexpr float largest_sum = keys / 2 * (1 << static_cast<i32>(OnlineSoftmax::headroom));
  using Scores = float[keys / 2];

 public:
  static constexpr i32 chunks = keys / chunk_keys;
  static constexpr i32 chunk_steps = chunk_keys / product_depth;

  OnlineSoftmax softmax;
  u32 packed[keys / 4];

  MASKL_INLINE void reset() {
    softmax.reset();
    is_settled_ = false;
  }

  /// The bits that any thread of the warp keeps. A chunk without any costs no arithmetic.
  static MASKL_INLINE u32 live_bits(PairBits bits) { return __reduce_or_sync(all_lanes, bits.rows[0] | bits.rows[1]); }

  static MASKL_INLINE void mask(Scores& scores, PairBits bits, u32 live) {
#pragma unroll
    for (i32 chunk = 0; chunk < chunks; ++chunk) {
      if (is_live(live, chunk)) drop_masked(scores, bits, chunk * chunk_scores, (chunk + 1) * chunk_scores);
    }
  }

  /// Each old chunk's product must be a running group, and these the last groups. It returns what
  /// OnlineSoftmax::absorb does.
  MASKL_INLINE bool replace(Scores& scores, u32 live, float to_log2, float (&factors)[2]) {
    float shifts[2] = {-softmax.reference[0] * to_log2, -softmax.reference[1] * to_log2};
    float sums[2];
    bool moved = false;
    bool searches = !is_settled_;
#pragma unroll 1
    do {
      if (searches) {
        moved = follow_maxima(scores, live, to_log2, factors);
        softmax.find_shifts(scores, to_log2, shifts);
        is_settled_ = softmax.is_settled(to_log2);
      }
      sums[0] = sums[1] = 0;
      exponentiate<0>(scores, live, to_log2, shifts, sums);
      searches = uniform(!searches & !(sums[0] + sums[1] <= largest_sum));
    } while (searches);
    softmax.sums[0] += sums[0];
    softmax.sums[1] += sums[1];
    return moved;
  }

  MASKL_INLINE void drop(i32 accumulator) { packed[accumulator / 2] &= accumulator % 2 == 0 ? 0xffff0000U : 0xffffU; }

 private:
  static MASKL_INLINE bool is_live(u32 live, i32 chunk) {
    return (live & ((1U << chunk_bits) - 1) << chunk * chunk_bits) != 0;
  }

  MASKL_INLINE bool follow_maxima(const Scores& scores, u32 live, float to_log2, float (&factors)[2]) {
    float partial[4] = {-infinity(), -infinity(), -infinity(), -infinity()};
#pragma unroll
    for (i32 chunk = 0; chunk < chunks; ++chunk) {
      if (!is_live(live, chunk)) continue;
#pragma unroll
      for (i32 i = 0; i < chunk_scores; ++i) partial[i % 4] = fmaxf(partial[i % 4], scores[chunk * chunk_scores + i]);
    }
    return softmax.follow({fmaxf(partial[0], partial[1]), fmaxf(partial[2], partial[3])}, to_log2, factors);
  }

  /// This chunk and those after it.
  template <i32 chunk>
  MASKL_INLINE void exponentiate(const Scores& scores, u32 live, float to_log2, const float (&shifts)[2],
                                 float (&sums)[2]) {
    constexpr i32 first = chunk * chunk_scores / 2;
    wait_for_products<chunks - 1 - chunk>();
    if (is_live(live, chunk)) {
#pragma unroll
      for (i32 i = first; i < first + chunk_scores / 2; ++i) {
        const float low = fast_exp2(fmaf(scores[2 * i], to_log2, shifts[i % 2]));
        const float high = fast_exp2(fmaf(scores[2 * i + 1], to_log2, shifts[i % 2]));
        sums[i % 2] += low + high;
        packed[i] = pack<Element>(low, high);
      }
    } else {
// Plain zeros would be lifted above the wait, and ptxas would then run the products one at a time.
#pragma unroll
      for (i32 i = first; i < first + chunk_scores / 2; ++i) asm volatile("mov.u32 %0, 0;" : "=r"(packed[i])::"memory");
    }
    if constexpr (chunk + 1 < chunks) exponentiate<chunk + 1>(scores, live, to_log2, shifts, sums);
  }

  bool is_settled_;
};

}  // namespace maskl::device
