// From a warp's scores, 16 keys by some queries, to their weights and gradients.
#pragma once

#include "dropout_pattern.cuh"
#include "language/gradients.cuh"

namespace maskl::device {

/// For each query of a block.
template <i32 queries>
struct alignas(16) Statistics {
  float shift[queries];  ///< Minus the log-sum-exp: in bits without a score, else natural.
  float delta[queries];  ///< dO . O - dLSE
};

template <class Config, class Score>
constexpr bool is_plain = Score::is_identity && !Config::dropout;

/// Counted from the start of the sequence.
struct PlaceOfPairs {
  Context c;
  i32 first_key;
  i32 first_query;
};

struct PairsOfWarp {
  const float* shifts;  ///< The Statistics, from its first query on.
  const float* deltas;
  PairBits bits;
  bool is_masked;  ///< If not, all bits are set.
};

/// Reads two columns at once, which the compiler shares between the four accumulators that use them.
MASKL_INLINE float of_column(const float* values, i32 i) {
  const float2 both = *reinterpret_cast<const float2*>(values + column_of_bit(bit_of_accumulator(i) & ~1));
  return i % 2 == 0 ? both.x : both.y;
}

template <i32 count, class Take>
MASKL_INLINE void differentiate_plainly(float scale, const PairsOfWarp& pairs, float (&scores)[count],
                                        const float (&d_weights)[count], Take take) {
#pragma unroll
  for (i32 i = 0; i < count; ++i) scores[i] = fmaf(scores[i], scale * log2_e, of_column(pairs.shifts, i));
  if (pairs.is_masked) drop_masked(scores, pairs.bits);
#pragma unroll
  for (i32 i = 0; i < count; i += 2) {
    const float2 weights{fast_exp2(scores[i]), fast_exp2(scores[i + 1])};
    take(i, weights,
         float2{weights.x * (d_weights[i] - of_column(pairs.deltas, i)),
                weights.y * (d_weights[i + 1] - of_column(pairs.deltas, i + 1))});
  }
}

template <class Config, class Score, i32 count, class Take>
MASKL_INLINE void differentiate_score(const BackwardArguments& args, const typename Score::Data& data,
                                      const PlaceOfPairs& place, const PairsOfWarp& pairs, const float (&scores)[count],
                                      const float (&d_weights)[count], Take take) {
  const Context& c = place.c;
  const auto head = Score::head(data, c);
  const i32 kv = c.sequence.kv.offset + place.first_key;
  const typename Score::Key keys[2] = {Score::key(data, c, head, kv + row_in_warp(0)),
                                       Score::key(data, c, head, kv + row_in_warp(1))};
  const DropoutPattern<Config::dropout> pattern(args.dropout, c);
  const u32 key_words[2] = {pattern.key(kv + row_in_warp(0)), pattern.key(kv + row_in_warp(1))};
  GradientRun runs[Score::reads > 0 ? Score::reads : 1];
  float weights[2][2], d_scores[2][2];
#pragma unroll
  for (i32 bit = 0; bit < count / 2; ++bit) {
    const i32 q = c.sequence.q.offset + place.first_query + column_of_bit(bit);
    const auto query = Score::query(data, c, head, q);
#pragma unroll
    for (i32 row = 0; row < 2; ++row) {
      const i32 i = accumulator_of(row, bit);
      const auto score = Score::derive(data, c, head, query, keys[row], scores[i] * args.scale);
      const float shift = of_column(pairs.shifts, i);
      const float exponent = Score::is_identity ? fmaf(score.value, log2_e, shift) : (score.value + shift) * log2_e;
      const float weight = fast_exp2((pairs.bits.rows[row] >> bit & 1) != 0 ? exponent : -infinity());
      const float factor = pattern.factor(pattern.query(q), key_words[row]);
      const float d_score = weight * (d_weights[i] * factor - of_column(pairs.deltas, i));
      // Where a pair has no weight, its derivatives may be NaN.
      const auto chained = [&](float derivative) { return weight == 0 ? 0 : d_score * derivative; };
      weights[row][bit % 2] = weight * factor;
      d_scores[row][bit % 2] = Score::has_constant_slope ? d_score * score.by_score : chained(score.by_score);
      if (bit % 2 != 0)
        take(i - 1, float2{weights[row][0], weights[row][1]}, float2{d_scores[row][0], d_scores[row][1]});
#pragma unroll(Score::is_large ? 1 : 16)
      for (i32 read = 0; read < Score::reads; ++read) {
        runs[read].add(score.of[read].gradient, chained(score.of[read].by_read));
      }
    }
  }
#pragma unroll(Score::is_large ? 1 : 16)
  for (i32 read = 0; read < Score::reads; ++read) runs[read].finish();
}

/// Calls take(i, weights, gradients of scores) for accumulators i and i + 1, for each even i. It may spoil `scores`.
template <class Config, class Score, i32 count, class Take>
MASKL_INLINE void differentiate_pairs(const BackwardArguments& args, const typename Score::Data& data,
                                      const PlaceOfPairs& place, const PairsOfWarp& pairs, float (&scores)[count],
                                      const float (&d_weights)[count], Take take) {
  if constexpr (is_plain<Config, Score>) {
    differentiate_plainly(args.scale, pairs, scores, d_weights, take);
  } else {
    differentiate_score<Config, Score>(args, data, place, pairs, scores, d_weights, take);
  }
}

}  // namespace maskl::device
