// As differentiate.cuh, for a short score that depends on the logit alone and has a slope that varies, such as a
// softcap. Each weight takes its slope along, so that some are found under the product of the gradients.
#pragma once

#include "attention/backward/differentiate.cuh"

namespace maskl::device {

template <class Config, class Score>
constexpr bool is_short_and_pointwise =
    Score::is_pointwise && !Score::has_constant_slope && !Score::is_long && Score::reads == 0 && !Config::dropout;

/// It spoils both arrays of floats, and touches neither before it has awaited it.
template <class Config, class Score, i32 count, class Pairs, class AwaitGradients, class AwaitScores>
MASKL_INLINE void differentiate_pointwise(const BackwardArguments& args, const typename Score::Data& data,
                                          const Context& c, const Pairs& pairs, float (&scores)[count],
                                          float (&d_weights)[count], u32 (&weights)[count / 2],
                                          u32 (&d_scores)[count / 2], AwaitGradients await_gradients,
                                          AwaitScores await_scores) {
  using Element = typename Config::Element;
  // They take about as long as that product. More would crowd the registers, and were slower.
  constexpr i32 early = count / 4;
  const auto head = Score::head(data, c);
  const auto weigh = [&](i32 first) {
    float two[2];
#pragma unroll
    for (i32 i = first; i < first + 2; ++i) {
      const auto score = Score::derive(data, c, head, {}, {}, 0, scores[i] * args.scale);
      two[i % 2] = weight_of<Score>(pairs, i, score.value + pairs.shifts.of_accumulator(i));
      scores[i] = weighted(two[i % 2], score.by_score);
    }
    weights[first / 2] = pack<Element>(two[0], two[1]);
  };
  const auto d_score = [&](i32 i) { return scores[i] * (d_weights[i] - pairs.deltas.of_accumulator(i)); };

  await_scores();
#pragma unroll
  for (i32 first = 0; first < early; first += 2) weigh(first);
  await_gradients();
#pragma unroll
  for (i32 first = 0; first < count; first += 2) {
    if (first >= early) weigh(first);
    d_scores[first / 2] = pack<Element>(d_score(first), d_score(first + 1));
  }
  if (!pairs.is_masked) return;
#pragma unroll
  for (i32 i = 0; i < count; i += 2) {
    const auto half_of = [&](i32 one, u32 half) {
      return pairs.bits.has(row_of_accumulator(one), bit_of_accumulator(one)) ? half : 0;
    };
    const u32 kept = half_of(i, 0x0000ffff) | half_of(i + 1, 0xffff0000);
    weights[i / 2] &= kept;
    d_scores[i / 2] &= kept;
  }
}

}  // namespace maskl::device
