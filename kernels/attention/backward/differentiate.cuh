// From a warp's scores, 16 keys by some queries, to their weights and gradients.
#pragma once

#include "attention/backward/statistics.cuh"
#include "attention/backward/table_gradients.cuh"
#include "attention/dropout_pattern.cuh"
#include "attention/strip_values.cuh"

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

/// Otherwise, the gradients of reads need each weight as soon as its score is known.
template <class Config, class Score>
constexpr bool weighs_with_score = !weighs_first<Config, Score> && Score::reads > 0;

/// What of a warp's scores can be on its way before their products are there.
template <class Score, i32 count>
struct StripInputs {
  MASKL_INLINE StripInputs(const typename Score::Data& data, const PlaceOfPairs& place)
      : head(Score::head(data, place.c)),
        positions(place.c.sequence.kv.offset + place.first_key, place.c.sequence.q.offset + place.first_query),
        keys{Score::key(data, place.c, head, positions.of_row(0)),
             Score::key(data, place.c, head, positions.of_row(1))},
        values(data, head, {place.c, place.first_key, place.first_query, 0, count}) {}

  const typename Score::Head head;
  const Positions positions;
  const typename Score::Key keys[2];
  StripValues<Score, count, true> values;
};

/// Turns products into the exponents of weights, and the weights' gradients into what the weights multiply to give the
/// scores' gradients. With weighs_first it leaves those gradients, and notes the slope. With weighs_with_score it goes
/// on to the weights and the scores' gradients, and adds to the parameters'. Returns the pairs that dropout keeps.
template <class Config, class Score, bool uses_values, i32 count, class Pairs, class Table>
MASKL_INLINE PairBits apply_derived_score(const BackwardArguments& args, const typename Score::Data& data,
                                          const PlaceOfPairs& place, const Pairs& pairs,
                                          StripInputs<Score, count>& inputs, const Table& table, float (&scores)[count],
                                          float (&d_weights)[count], float& slope) {
  const Context& c = place.c;
  const auto& head = inputs.head;
  const auto& keys = inputs.keys;
  const Positions& positions = inputs.positions;
  const auto tile = tile_view_at<Score>(data, c, positions.of_bit(0), positions.of_row(0));
  const DropoutPattern<Config::dropout> pattern(args.dropout, c);
  const u32 key_words[2] = {pattern.key(positions.of_row(0)), pattern.key(positions.of_row(1))};
  const QueryWords<Config::dropout, count> query_words(pattern, positions);
  PairBits survivors{};
  constexpr i32 reads = weighs_with_score<Config, Score> ? Score::reads : 0;
  constexpr i32 reads_by_pairs = reads > 0 ? count_reads_by_pairs<Score>() : 0;
  GradientRun runs[reads > 0 ? reads : 1];
  SquareGradients<Score> squares(parameter_sums_of<Config>(args), data, place);
  // Adding to gradients pair by pair takes many branches, so it too is not unrolled.
  constexpr bool is_rolled = reads_by_pairs > 0 || Score::is_long_in_tiles || !uses_values;
  constexpr i32 group =
      reads > reads_by_pairs || (is_rolled && Table::queries > 0) ? square_accumulators : (is_rolled ? 4 : count);
#pragma unroll(is_rolled ? 1 : count)
  for (i32 first = 0; first < count; first += group) {
    float entries[square_accumulators];
#pragma unroll
    for (i32 bit_in_group = 0; bit_in_group < group / 2; ++bit_in_group) {
      const i32 bit = first / 2 + bit_in_group;
      if (uses_values && bit_in_group % 4 == 0 && 4 * bit < Table::queries) table.load(2 * bit, entries);
      using Column = typename StripValues<Score, count, true>::Column;
      const Column column = uses_values ? inputs.values.next(first / 4 + bit_in_group / 2, bit_in_group % 2)
                                        : Column{Score::query(data, c, head, positions.of_bit(bit))};
      const u32 query_word = group < count ? pattern.query(positions.of_bit(bit)) : query_words.of_bit(bit_in_group);
#pragma unroll
      for (i32 row = 0; row < 2; ++row) {
        const i32 i = accumulator_of(row, bit_in_group);
        const auto score = [&] {
          const i32 distance = -positions.distance(row, bit);
          if constexpr (uses_values) {
            float entry = 0;
            if constexpr (Score::has_tile) {
              entry = 8 * (bit / 2) < Table::queries ? entries[i % square_accumulators]
                                                     : tile.entries(8 * row)[tile.row(8 * (bit / 2) + bit % 2)];
            }
            return Score::derive_in_tile(data, c, head, column.stage, keys[row], distance, scores[i] * args.scale,
                                         column.diagonals[row], entry, column.looked_up[row]);
          } else {
            return Score::derive(data, c, head, column.stage, keys[row], distance, scores[i] * args.scale);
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
        if constexpr (reads == 0) {
          d_weights[i] = d_weight * slope;
          continue;
        }

        const float exponential = weight_of<Score>(pairs, first + i, scores[i]), d_score = exponential * d_weight;
        const float weight = scores[i] = pairs.bits.has(row, bit) ? exponential : 0;
        d_weights[i] = if_weighted(weight, d_score * slope);
        if constexpr (reads > reads_by_pairs) squares.add_pair(i % square_accumulators, weight, d_score, score);
#pragma unroll(Score::is_large ? 1 : 16)
        for (i32 read = 0; read < (reads_by_pairs > 0 ? reads : 0); ++read) {
          if (!is_summed_by_squares(Score::reach_of(read)))
            runs[read].add(parameter_sums_of<Config>(args), score.of[read].gradient,
                           if_weighted(weight, d_score * score.of[read].by_read));
        }
      }
    }
    if constexpr (reads > reads_by_pairs) squares.end_square(first);
    if constexpr (group < count) {
      rotate<group>(scores);
      if constexpr (!weighs_first<Config, Score>) rotate<group>(d_weights);  // Or they are not there yet.
    }
  }
#pragma unroll(Score::is_large ? 1 : 16)
  for (i32 read = 0; read < reads; ++read) {
    if (!is_summed_by_squares(Score::reach_of(read))) runs[read].finish(parameter_sums_of<Config>(args));
  }
  if constexpr (reads > reads_by_pairs) squares.finish();
  return survivors;
}

struct NothingToAwait {
  MASKL_INLINE void operator()() const {}
};

/// For kernels that hold no tile of the score's table. See StepTable for one that does.
struct NoTable {
  static constexpr i32 queries = 0;
  MASKL_INLINE void await() const {}
  MASKL_INLINE void load(i32, float (&)[square_accumulators]) const {}
  MASKL_INLINE void release() const {}
};

/// Calls take(i, weights, gradients of scores) for accumulators i and i + 1, for each even i. It spoils both arrays.
/// It does not touch scores before it has called await_scores(), nor d_weights before await_gradients().
template <class Config, class Score, i32 count, class Take, class Pairs = PairsOfWarp, class Await = NothingToAwait,
          class AwaitScores = NothingToAwait, class Table = NoTable>
MASKL_INLINE void differentiate_pairs(const BackwardArguments& args, const typename Score::Data& data,
                                      const PlaceOfPairs& place, const Pairs& pairs, float (&scores)[count],
                                      float (&d_weights)[count], Take take, Await await_gradients = {},
                                      AwaitScores await_scores = {}, const Table& table = {}) {
  constexpr bool in_two_passes = weighs_first<Config, Score>;
  constexpr bool is_weighed = weighs_with_score<Config, Score>;
  StripInputs<Score, count> inputs(data, place);
  table.await();
  await_scores();
  if constexpr (!in_two_passes) await_gradients();
  float slope;
  PairBits survivors;
  if (inputs.values.are_complete()) {
    survivors =
        apply_derived_score<Config, Score, true>(args, data, place, pairs, inputs, table, scores, d_weights, slope);
  } else if constexpr (Score::has_lookup) {
    survivors =
        apply_derived_score<Config, Score, false>(args, data, place, pairs, inputs, table, scores, d_weights, slope);
  }
  table.release();
  // With a slope, ptxas spills unless it can interleave the two halves, which a branch would prevent.
  if (!is_weighed && (pairs.is_masked || pairs.has_residues || !Score::has_constant_slope)) {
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
      const float weight = in_two_passes || is_weighed ? scores[i] : weight_of<Score>(pairs, i, scores[i]);
      if constexpr (in_two_passes) {
        const float d_weight = d_weights[i] - pairs.deltas.of_accumulator(i);
        by_scores[i] = weight * d_weight;
        d_weights[i] = d_weight * slope;
      }
      const bool survives = survivors.has(row_of_accumulator(i), bit_of_accumulator(i));
      weights[i % 2] = weight * dropout_factor<Config::dropout>(args.dropout, survives);
      d_scores[i % 2] = Score::has_constant_slope ? weight * d_weights[i] : weighted(weight, d_weights[i]);
      if constexpr (is_weighed) d_scores[i % 2] = d_weights[i];
    }
    take(first, float2{weights[0], weights[1]}, float2{d_scores[0], d_scores[1]});
  }
  // Where no pair is kept, the products may be of anything.
  if constexpr (in_two_passes && Score::reads > 0) {
    if (uniform((pairs.bits.rows[0] | pairs.bits.rows[1]) != 0))
      add_to_added_reads<Score>(parameter_sums_of<Config>(args), data, place, by_scores);
  }
}

}  // namespace maskl::device
