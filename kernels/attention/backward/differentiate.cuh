// From a warp's scores, 16 keys by some queries, to their weights and gradients.
#pragma once

#include "attention/backward/statistics.cuh"
#include "attention/backward/table_gradients.cuh"
#include "attention/dropout_pattern.cuh"

namespace maskl::device {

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

/// Dropout's word for each of a thread's columns. The eight lanes that need the same ones work out an eighth each.
template <bool enabled, i32 count>
class QueryWords {
 public:
  MASKL_INLINE QueryWords(const DropoutPattern<enabled>& pattern, const Positions& positions) {
#pragma unroll
    for (i32 i = 0; i < held; ++i) mine_[i] = pattern.query(positions.of_bit(i / 2 * 16 + i % 2) + 8 * row_in_warp(0));
  }

  MASKL_INLINE u32 of_bit(i32 bit) const {
    return enabled ? __shfl_sync(all_lanes, mine_[bit / 16 * 2 + bit % 2], bit / 2 % 8 * 4 + lane_index() % 4) : 0;
  }

 private:
  static constexpr i32 held = round_up(count, 32) / 16;

  u32 mine_[held];
};

/// Whether the weights can be found before their gradients are known, with nothing else to remember.
template <class Config, class Score>
constexpr bool weighs_first = Score::has_constant_slope&& Score::only_adds_reads && !Config::dropout;

/// Turns products into the exponents of weights, and the weights' gradients into what the weights multiply to give the
/// scores' gradients. It adds to the parameters' gradients, but with weighs_first only notes the slope.
/// Returns the pairs that dropout keeps.
template <class Config, class Score, i32 count, class Pairs>
MASKL_INLINE PairBits apply_derived_score(const BackwardArguments& args, const typename Score::Data& data,
                                          const PlaceOfPairs& place, const Pairs& pairs, float (&scores)[count],
                                          float (&d_weights)[count], float& slope) {
  const Context& c = place.c;
  const auto head = Score::head(data, c);
  const Positions positions(c.sequence.kv.offset + place.first_key, c.sequence.q.offset + place.first_query);
  const typename Score::Key keys[2] = {Score::key(data, c, head, positions.of_row(0)),
                                       Score::key(data, c, head, positions.of_row(1))};
  const auto tile = tile_view_at<Score>(data, c, positions.of_bit(0), positions.of_row(0));
  const DropoutPattern<Config::dropout> pattern(args.dropout, c);
  const u32 key_words[2] = {pattern.key(positions.of_row(0)), pattern.key(positions.of_row(1))};
  const QueryWords<Config::dropout, count> query_words(pattern, positions);
  PairBits survivors{};
  constexpr i32 reads = weighs_first<Config, Score> ? 0 : Score::reads;
  constexpr i32 reads_by_pairs = reads > 0 ? count_reads_by_pairs<Score>() : 0;
  GradientRun runs[reads > 0 ? reads : 1];
  SquareGradients<Score> squares(args.parameter_sums, data, place);
  // Adding to gradients pair by pair takes many branches, so it too is not unrolled.
  constexpr i32 group = reads > reads_by_pairs ? square_accumulators : (reads > 0 || Score::is_long ? 4 : count);
  constexpr i32 unroll = reads_by_pairs > 0 || Score::is_long ? 1 : count;
#pragma unroll unroll
  for (i32 first = 0; first < count; first += group) {
    float amounts[most_classified_reads][square_accumulators];
#pragma unroll
    for (i32 bit_in_group = 0; bit_in_group < group / 2; ++bit_in_group) {
      const i32 bit = first / 2 + bit_in_group;
      const auto query = Score::query(data, c, head, positions.of_bit(bit));
      const u32 query_word = group < count ? pattern.query(positions.of_bit(bit)) : query_words.of_bit(bit_in_group);
#pragma unroll
      for (i32 row = 0; row < 2; ++row) {
        const i32 i = accumulator_of(row, bit_in_group);
        const auto score = [&] {
          const i32 distance = -positions.distance(row, bit);
          if constexpr (Score::has_tile) {
            const float entry = tile.entries(8 * row)[tile.row(8 * (bit / 2) + bit % 2)];
            return Score::derive_in_tile(data, c, head, query, keys[row], distance, scores[i] * args.scale, entry);
          } else {
            return Score::derive(data, c, head, query, keys[row], distance, scores[i] * args.scale);
          }
        }();
        const bool survives = pattern.keeps(query_word, key_words[row]);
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
        for (i32 read = 0; read < reads; ++read) {
          const float amount = weighted(weight, d_weight * score.of[read].by_read);
          if (is_summed_by_squares(Score::reach_of(read))) {
            amounts[read % most_classified_reads][i] = amount;
          } else {
            runs[read].add(args.parameter_sums, score.of[read].gradient, amount);
          }
        }
      }
    }
    if constexpr (reads > reads_by_pairs) squares.add(first, amounts);
    if constexpr (group < count) {
      rotate<group>(scores);
      rotate<group>(d_weights);
    }
  }
#pragma unroll(Score::is_large ? 1 : 16)
  for (i32 read = 0; read < reads; ++read) {
    if (!is_summed_by_squares(Score::reach_of(read))) runs[read].finish(args.parameter_sums);
  }
  if constexpr (reads > reads_by_pairs) squares.finish();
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
  float by_scores[count];
#pragma unroll
  for (i32 first = 0; first < count; first += 2) {
    float weights[2], d_scores[2];
#pragma unroll
    for (i32 i = first; i < first + 2; ++i) {
      const float weight = in_two_passes ? scores[i] : weight_of<Score>(pairs, i, scores[i]);
      if constexpr (in_two_passes) {
        const float d_weight = d_weights[i] - pairs.deltas.of_accumulator(i);
        by_scores[i] = weight * d_weight;
        d_weights[i] = d_weight * slope;
      }
      const bool survives = survivors.has(row_of_accumulator(i), bit_of_accumulator(i));
      weights[i % 2] = weight * dropout_factor<Config::dropout>(args.dropout, survives);
      d_scores[i % 2] = Score::has_constant_slope ? weight * d_weights[i] : weighted(weight, d_weights[i]);
    }
    take(first, float2{weights[0], weights[1]}, float2{d_scores[0], d_scores[1]});
  }
  // Where no pair is kept, the products may be of anything.
  if constexpr (in_two_passes && Score::reads > 0) {
    if (uniform((pairs.bits.rows[0] | pairs.bits.rows[1]) != 0))
      add_to_added_reads<Score>(args.parameter_sums, data, place, by_scores);
  }
}

}  // namespace maskl::device
