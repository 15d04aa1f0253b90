// From a warp's scores, 16 keys by some queries, to their weights and gradients.
#pragma once

#include "attention/backward/statistics.cuh"
#include "attention/dropout_pattern.cuh"
#include "language/gradients.cuh"

namespace maskl::device {

/// Counted from the start of the sequence.
struct PlaceOfPairs {
  Context c;
  i32 first_key;
  i32 first_query;
};

/// A value for each of a warp's columns. They are read when needed, or at once if `held` gives their number.
template <i32 held>
class ColumnValues {
 public:
  MASKL_INLINE ColumnValues(const float* values) : values_(values) {  // NOLINT(google-explicit-constructor)
#pragma unroll
    for (i32 i = 0; i < held / 8; ++i) held_[i] = read(i);
  }

  MASKL_INLINE float of_accumulator(i32 i) const {
    const float2 both = held > 0 ? held_[i / 4] : read(i / 4);
    return i % 2 == 0 ? both.x : both.y;
  }

 private:
  /// Two columns at once, which the compiler shares between the four accumulators that use them.
  MASKL_INLINE float2 read(i32 pair) const {
    return *reinterpret_cast<const float2*>(values_ + column_of_bit(2 * pair));
  }

  const float* values_;
  float2 held_[held > 0 ? held / 8 : 1];
};

template <i32 held>
struct PairsOfWarpWith {
  ColumnValues<held> shifts;  ///< The Statistics, from the warp's first query on.
  ColumnValues<held> deltas;
  ColumnValues<0> residues;  ///< Read only with a score.
  bool has_residues;
  PairBits bits;
  bool is_masked;  ///< If not, all bits are set.
};
using PairsOfWarp = PairsOfWarpWith<0>;

/// Of accumulator i, whose score has been shifted.
template <class Score, class Pairs>
MASKL_INLINE float weight_of(const Pairs& pairs, i32 i, float shifted) {
  return fast_exp2(Score::is_identity ? shifted : fmaf(shifted, log2_e, pairs.residues.of_accumulator(i)));
}

/// Where a pair has no weight, its derivatives may be NaN.
MASKL_INLINE float weighted(float weight, float derivative) { return weight == 0 ? 0 : weight * derivative; }

/// Whether the weights can be found before their gradients are known, with nothing else to remember.
template <class Config, class Score>
constexpr bool weighs_first = Score::has_constant_slope&& Score::reads == 0 && !Config::dropout;

/// Turns products into the exponents of weights, and the weights' gradients into what the weights multiply to give the
/// scores' gradients. With weighs_first it only notes the slope for that. Adds to the parameters' gradients, and
/// returns the pairs that dropout keeps.
template <class Config, class Score, i32 count, class Pairs>
MASKL_INLINE PairBits apply_derived_score(const BackwardArguments& args, const typename Score::Data& data,
                                          const PlaceOfPairs& place, const Pairs& pairs, float (&scores)[count],
                                          float (&d_weights)[count], float& slope) {
  const Context& c = place.c;
  const auto head = Score::head(data, c);
  const Positions positions(c.sequence.kv.offset + place.first_key, c.sequence.q.offset + place.first_query);
  const typename Score::Key keys[2] = {Score::key(data, c, head, positions.of_row(0)),
                                       Score::key(data, c, head, positions.of_row(1))};
  const DropoutPattern<Config::dropout> pattern(args.dropout, c);
  const u32 key_words[2] = {pattern.key(positions.of_row(0)), pattern.key(positions.of_row(1))};
  PairBits survivors{};
  GradientRun runs[Score::reads > 0 ? Score::reads : 1];
  // Adding to gradients takes many branches, so it too is not unrolled.
  constexpr i32 group = Score::reads > 0 || Score::is_long ? 4 : count;
#pragma unroll 1
  for (i32 first = 0; first < count; first += group) {
#pragma unroll
    for (i32 bit_in_group = 0; bit_in_group < group / 2; ++bit_in_group) {
      const i32 bit = first / 2 + bit_in_group;
      const auto query = Score::query(data, c, head, positions.of_bit(bit));
#pragma unroll
      for (i32 row = 0; row < 2; ++row) {
        const i32 i = accumulator_of(row, bit_in_group);
        const auto score =
            Score::derive(data, c, head, query, keys[row], -positions.distance(row, bit), scores[i] * args.scale);
        const bool survives = pattern.keeps(pattern.query(positions.of_bit(bit)), key_words[row]);
        if (survives) survivors.rows[row] |= 1U << bit;
        const float shift = pairs.shifts.of_accumulator(first + i);
        scores[i] = Score::is_identity ? fmaf(scores[i], args.scale * log2_e, shift) : score.value + shift;
        slope = score.by_score;
        if constexpr (weighs_first<Config, Score>) {
          if (!Score::is_identity) scores[i] *= log2_e;
          continue;
        }
        const float d_weight = d_weights[i] * dropout_factor<Config::dropout>(args.dropout, survives) -
                               pairs.deltas.of_accumulator(first + i);
        d_weights[i] = d_weight * slope;

        const float weight =
            Score::reads > 0 && pairs.bits.has(row, bit) ? weight_of<Score>(pairs, first + i, scores[i]) : 0;
#pragma unroll(Score::is_large ? 1 : 16)
        for (i32 read = 0; read < Score::reads; ++read) {
          runs[read].add(args.parameter_sums, score.of[read].gradient,
                         weighted(weight, d_weight * score.of[read].by_read));
        }
      }
    }
    if constexpr (group < count) {
      rotate<group>(scores);
      rotate<group>(d_weights);
    }
  }
#pragma unroll(Score::is_large ? 1 : 16)
  for (i32 read = 0; read < Score::reads; ++read) runs[read].finish(args.parameter_sums);
  return survivors;
}

struct NothingToAwait {
  MASKL_INLINE void operator()() const {}
};

/// Calls take(i, weights, gradients of scores) for accumulators i and i + 1, for each even i. It spoils both arrays.
/// It does not touch d_weights before it has called await_gradients().
template <class Config, class Score, i32 count, class Take, class Pairs = PairsOfWarp, class Await = NothingToAwait>
MASKL_INLINE void differentiate_pairs(const BackwardArguments& args, const typename Score::Data& data,
                                      const PlaceOfPairs& place, const Pairs& pairs, float (&scores)[count],
                                      float (&d_weights)[count], Take take, Await await_gradients = {}) {
  constexpr bool in_two_passes = weighs_first<Config, Score>;
  if constexpr (!in_two_passes) await_gradients();
  float slope;
  const PairBits survivors = apply_derived_score<Config, Score>(args, data, place, pairs, scores, d_weights, slope);
  // With a slope, ptxas spills unless it can interleave the two halves, which a branch would prevent.
  if (pairs.is_masked || pairs.has_residues || !Score::has_constant_slope) {
    drop_masked(scores, pairs.bits);
    // Residues are rare, and behind this branch they cost the other steps nothing.
#pragma unroll
    for (i32 i = 0; in_two_passes && !Score::is_identity && i < count; ++i)
      scores[i] += pairs.residues.of_accumulator(i);
  }
  if constexpr (in_two_passes) {
#pragma unroll
    for (float& score : scores) score = fast_exp2(score);
    await_gradients();
  }
#pragma unroll
  for (i32 first = 0; first < count; first += 2) {
    float weights[2], d_scores[2];
#pragma unroll
    for (i32 i = first; i < first + 2; ++i) {
      const float weight = in_two_passes ? scores[i] : weight_of<Score>(pairs, i, scores[i]);
      if constexpr (in_two_passes) d_weights[i] = (d_weights[i] - pairs.deltas.of_accumulator(i)) * slope;
      const bool survives = survivors.has(row_of_accumulator(i), bit_of_accumulator(i));
      weights[i % 2] = weight * dropout_factor<Config::dropout>(args.dropout, survives);
      d_scores[i % 2] = Score::has_constant_slope ? weight * d_weights[i] : weighted(weight, d_weights[i]);
    }
    take(first, float2{weights[0], weights[1]}, float2{d_scores[0], d_scores[1]});
  }
}

}  // namespace maskl::device
