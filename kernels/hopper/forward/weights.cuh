// Turns a warp's scores into the packed weights of its next product, in chunks of 32 keys. A chunk takes the place of
// the previous tile's as soon as that one's product is done, so the scores outlive their exponentials. That lets most
// tiles skip the search for maxima: they keep the old references, and start again if a sum shows that one was too low.
#pragma once

#include "attention/softmax.cuh"
#include "hopper/ptxas.cuh"
#include "ptx/wgmma.cuh"

namespace maskl::device {

/// The products of the old chunks must be the last groups that were committed, one for each.
/// Under a coarse layout a warp mostly keeps two neighbouring chunks whole or not at all, so they share their branches.
template <class Element, i32 keys, bool has_coarse_layout>
class TileWeights {
  static constexpr i32 thread_scores = keys / 2;
  static constexpr i32 chunk_keys = 32;
  static constexpr i32 chunk_scores = chunk_keys / 2;
  static constexpr i32 chunk_bits = chunk_keys / words_per_query;
  static constexpr i32 branch_chunks = has_coarse_layout ? 2 : 1;
  static_assert(keys % (branch_chunks * chunk_keys) == 0);
  /// A thread's weights can pass this only if one of them is beyond the headroom. It also keeps each within f16.
  static constexpr float largest_sum = thread_scores * (1 << static_cast<i32>(OnlineSoftmax::headroom));
  using Scores = float[thread_scores];

 public:
  static constexpr i32 chunks = keys / chunk_keys;
  static constexpr i32 chunk_steps = chunk_keys / product_depth;

  struct Outcome {
    bool moved;  ///< See OnlineSoftmax::absorb.
    bool is_settled;
  };

  OnlineSoftmax softmax;
  u32 packed[keys / 4];

  /// For a tile that is kept whole, when the softmax is settled. Returns false if replace() must follow.
  /// score(begin, end) comes before those accumulators are used, and leaves them in `unit`s. await_next() comes
  /// halfway.
  template <bool scores_early, bool holds_first_half, class Score, class Await>
  MASKL_INLINE bool try_replacing(Scores& scores, float to_log2, float unit, Score score, Await await_next) {
    constexpr i32 half = chunks / 2;
    float shifts[2];
    softmax.settled_shifts(to_log2, shifts);
    float sums[2] = {-0.0F, -0.0F};
    if (scores_early) score(0, half * chunk_scores);
    wait_for_products<chunks - half>();

    if (!holds_first_half || ptxas::opaque_true()) {
      if (!scores_early) score(0, half * chunk_scores);
      exponentiate(scores, 0, half, to_log2 * unit, shifts, sums);
    }

    ptxas::hold_next_wait_below(await_next);
    if (scores_early) score(half * chunk_scores, chunks * chunk_scores);
    wait_for_products<0>();
    if (!scores_early) score(half * chunk_scores, chunks * chunk_scores);
    exponentiate(scores, half, chunks, to_log2 * unit, shifts, sums);

    const bool fits = !overflows(sums);
    if (fits) add(sums);
    return fits;
  }

  /// For any tile. It must search if it is first, or the softmax is not settled. A chunk in which the warp keeps
  /// nothing costs no arithmetic.
  MASKL_INLINE Outcome replace(Scores& scores, PairBits bits, bool is_first, bool searches, float to_log2,
                               float (&factors)[2]) {
    const u32 live = __reduce_or_sync(all_lanes, bits.rows[0] | bits.rows[1]);
    float shifts[2], sums[2];
    softmax.settled_shifts(to_log2, shifts);
    Outcome outcome{false, true};
    // Such a warp may keep nothing for many tiles, in which there is no reference to find.
    if constexpr (has_coarse_layout) {
      outcome.is_settled = !searches;
      searches &= is_first | (live != 0);
    }

#pragma unroll 1
    do {
      if (searches) {
        float maxima[2];
        find_maxima(scores, bits, live, maxima);
        if (is_first) {
          softmax.start(maxima);
        } else {
          outcome.moved = softmax.follow(maxima, to_log2, factors);
        }
        softmax.settled_shifts(to_log2, shifts);
        outcome.is_settled = softmax.is_settled(to_log2);
        if (!outcome.is_settled) {
          softmax.update_is_far(to_log2);
          softmax.find_shifts(scores, to_log2, shifts);
        }
      }
      sums[0] = sums[1] = 0;
      replace_from<0>(scores, bits, live, to_log2, shifts, sums);
      searches = !searches & overflows(sums);
    } while (searches);
    add(sums);
    return outcome;
  }

  MASKL_INLINE void drop(i32 accumulator) { packed[accumulator / 2] &= accumulator % 2 == 0 ? 0xffff0000U : 0xffffU; }

 private:
  static MASKL_INLINE bool is_live(u32 live, i32 chunk) {
    return (live & ((1U << branch_chunks * chunk_bits) - 1) << chunk * chunk_bits) != 0;
  }
  static MASKL_INLINE bool overflows(const float (&sums)[2]) { return uniform(!(sums[0] + sums[1] <= largest_sum)); }

  MASKL_INLINE void add(const float (&sums)[2]) {
    softmax.sums[0] += sums[0];
    softmax.sums[1] += sums[1];
  }

  static MASKL_INLINE void find_maxima(Scores& scores, PairBits bits, u32 live, float (&maxima)[2]) {
    float partial[4] = {-infinity(), -infinity(), -infinity(), -infinity()};
#pragma unroll
    for (i32 chunk = 0; chunk < chunks; chunk += branch_chunks) {
      if (!is_live(live, chunk)) continue;
      pin(bits.rows);
      const i32 begin = chunk * chunk_scores, end = begin + branch_chunks * chunk_scores;
      drop_masked(scores, bits, begin, end);
#pragma unroll
      for (i32 i = begin; i < end; ++i) partial[i % 4] = fmaxf(partial[i % 4], scores[i]);
    }
    maxima[0] = fmaxf(partial[0], partial[1]);
    maxima[1] = fmaxf(partial[2], partial[3]);
  }

  MASKL_INLINE void exponentiate(const Scores& scores, i32 first_chunk, i32 end_chunk, float to_log2,
                                 const float (&shifts)[2], float (&sums)[2]) {
#pragma unroll
    for (i32 i = first_chunk * chunk_scores / 2; i < end_chunk * chunk_scores / 2; ++i) {
      const float low = fast_exp2(fmaf(scores[2 * i], to_log2, shifts[i % 2]));
      const float high = fast_exp2(fmaf(scores[2 * i + 1], to_log2, shifts[i % 2]));
      sums[i % 2] += low + high;
      packed[i] = pack<Element>(low, high);
    }
  }

  template <i32 chunk>
  MASKL_INLINE void replace_from(Scores& scores, PairBits bits, u32 live, float to_log2, const float (&shifts)[2],
                                 float (&sums)[2]) {
    constexpr i32 next = chunk + branch_chunks;
    wait_for_products<chunks - next>();
    if (is_live(live, chunk)) {
      pin(bits.rows);
      drop_masked(scores, bits, chunk * chunk_scores, next * chunk_scores);
      exponentiate(scores, chunk, next, to_log2, shifts, sums);
    } else {
#pragma unroll
      for (i32 i = chunk * chunk_scores / 2; i < next * chunk_scores / 2; ++i) ptxas::zero_after_wait(packed[i], live);
    }
    if constexpr (next < chunks) replace_from<next>(scores, bits, live, to_log2, shifts, sums);
  }
};

}  // namespace maskl::device
