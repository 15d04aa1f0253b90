// What a warp of the table kernel keeps for a square while its readers pass: the table's entries, the mask's bits, and
// the sums of the read's gradient.
#pragma once

#include "attention/dropout_pattern.cuh"
#include "language/gradients.cuh"
#include "tables/square.cuh"
#include "tables/steps.cuh"

namespace maskl::device {

/// The Statistics of a tile's queries, from a warp's first on.
struct QueryStatistics {
  const float *shifts, *deltas, *residues;
};

template <class Config, class Mask, class Score>
struct SquareSums {
  EightEntries<typename Score::Lookup::Entry> entries[thread_queries]{};
  SquareAccumulators sums{};
  u32 kept = 0;  ///< A byte for each of a thread's queries.

  /// The corner counts from the start of the sequence, and may lie outside it.
  MASKL_INLINE void find_kept(const typename Mask::Data& data, const Context& c, i32 first_query, i32 first_key,
                              bool is_partial) {
    first_key += first_key_in_square();
    const u32 keys = low_bits(min(c.sequence.kv.len - first_key, thread_keys)) & ~low_bits(-first_key);
    kept = 0;
#pragma unroll
    for (i32 which = 0; which < thread_queries; ++which) {
      const u32 query = first_query + query_in_square(which);
      if (query < static_cast<u32>(c.sequence.q.len)) kept |= keys << thread_keys * which;
    }
    if (Mask::keeps_all || !is_partial) return;
    const auto head = Mask::head(data, c);
#pragma unroll 1
    for (i32 which = 0; which < thread_queries; which += 2) {
      const auto query = [&](i32 row) {
        return Mask::query(data, c, head, nearest_position(c.sequence.q, first_query + query_in_square(which + row)));
      };
      const auto upper = query(0), lower = query(1);
#pragma unroll(Mask::is_large ? 1 : 4)
      for (i32 bit = 0; bit < thread_keys; ++bit) {
        const auto key = Mask::key(data, c, head, nearest_position(c.sequence.kv, first_key + bit));
        if (!Mask::pair(data, c, head, upper, key)) kept &= ~(1U << (thread_keys * which + bit));
        if (!Mask::pair(data, c, head, lower, key)) kept &= ~(1U << (thread_keys * (which + 1) + bit));
      }
    }
  }

  /// From a step's products, which it spoils.
  MASKL_INLINE void add(const BackwardArguments& args, const typename Score::Data& data, const Context& c,
                        i32 first_query, i32 first_key, QueryStatistics statistics, SquareAccumulators& scores,
                        SquareAccumulators& d_weights) {
#pragma unroll
    for (i32 block = 0; block < square_blocks; ++block)
      apply_score(args, data, c, first_query, first_key, statistics, block, scores[block], d_weights[block]);
    if (uniform(kept != all_lanes)) {
#pragma unroll
      for (i32 block = 0; block < square_blocks; ++block)
        drop_masked(scores[block], {kept >> 2 * block * thread_keys, kept >> (2 * block + 1) * thread_keys});
    }
#pragma unroll
    for (i32 i = 0; i < square_blocks * count; ++i) {
      const float weight = fast_exp2(scores[i / count][i % count]);
      // Where a pair has no weight, its derivatives may be NaN.
      if (weight != 0) sums[i / count][i % count] += weight * d_weights[i / count][i % count];
    }
  }

 private:
  static constexpr i32 count = square_tokens / 2;

  /// Leaves the exponents of the weights, and what those multiply to give the read's gradient.
  MASKL_INLINE void apply_score(const BackwardArguments& args, const typename Score::Data& data, const Context& c,
                                i32 first_query, i32 first_key, QueryStatistics statistics, i32 block,
                                float (&scores)[count], float (&d_weights)[count]) const {
    const auto head = Score::head(data, c);
    const DropoutPattern<Config::dropout> pattern(args.dropout, c);
    const i32 rows[2] = {query_in_square(2 * block), query_in_square(2 * block + 1)};
    const i32 q = c.sequence.q.offset + first_query;
    const typename Score::Query queries[2] = {Score::query(data, c, head, q + rows[0]),
                                              Score::query(data, c, head, q + rows[1])};
    float values[count];
#pragma unroll
    for (i32 i = 0; i < count; ++i) values[i] = entries[2 * block + row_of_accumulator(i)][bit_of_accumulator(i)];
    constexpr i32 group = Score::is_long_in_tiles ? 4 : count;
#pragma unroll 1
    for (i32 first = 0; first < count; first += group) {
#pragma unroll
      for (i32 bit = 0; bit < group / 2; ++bit) {
        const i32 kv = c.sequence.kv.offset + first_key + first_key_in_square() + first / 2 + bit;
        const auto key = Score::key(data, c, head, kv);
#pragma unroll
        for (i32 row = 0; row < 2; ++row) {
          const i32 i = accumulator_of(row, bit);
          const auto score = Score::derive_in_tile(data, c, head, queries[row], key, kv - (q + rows[row]),
                                                   scores[i] * args.scale, {}, 0, values[i]);
          const bool survives = pattern.keeps(pattern.query(q + rows[row]), pattern.key(kv));
          const float d_weight = d_weights[i] * dropout_factor<Config::dropout>(args.dropout, survives);
          scores[i] = fmaf(score.value + statistics.shifts[rows[row]], log2_e, statistics.residues[rows[row]]);
          d_weights[i] = (d_weight - statistics.deltas[rows[row]]) * score.of[0].by_read;
        }
      }
      rotate<group>(scores);
      rotate<group>(d_weights);
      rotate<group>(values);
    }
  }
};

}  // namespace maskl::device
