// The score, for a warp's 16 queries of one head and some keys in order. `first_row` and `first_column` count from the
// start of the sequence.
#pragma once

#include "attention/strip_values.cuh"

namespace maskl::device {

/// For kernels that load no tile of the score's table.
struct NoEntries {
  MASKL_INLINE void load(i32, float (&)[8]) const {}
};

/// Holds what of the score depends on the rows alone.
template <class Score>
class RowScores {
 public:
  MASKL_INLINE void open(const typename Score::Data& data, const Context& c, i32 first_row) {
    head_ = Score::head(data, c);
#pragma unroll
    for (i32 row = 0; row < 2; ++row) {
      queries_[row] = Score::query(data, c, head_, c.sequence.q.offset + first_row + row_in_warp(row));
    }
  }

  /// Turns the products in [begin, end) into scores, in the unit of unit_of_scores(). A long score, or none, takes all.
  /// entries.load(first, eight) gives the tile's entries for the accumulators from `first` on.
  template <i32 count, class Entries = NoEntries>
  MASKL_INLINE void apply(const typename Score::Data& data, const Context& c, i32 first_row, i32 first_column,
                          float scale, float (&scores)[count], i32 begin = 0, i32 end = count,
                          const Entries& entries = {}) const {
    if constexpr (Score::is_identity) {
      if (!(scale > 0)) scale_rows(scores, {scale, scale});
    } else {
      const Strip<false> strip{c, first_row, first_column, begin, end};
      StripValues<Score, count, false> values(data, head_, strip);
      if constexpr (Score::has_lookup) {
        if (!values.are_complete()) return apply_by_pairs(data, strip, scale, scores);
      }
      // Of eight accumulators, which are held from `held_as` on.
      const auto apply_to = [&](i32 first, i32 held_as) {
        const Positions positions(c.sequence.q.offset + first_row, c.sequence.kv.offset + first_column);
        float eight[8];
        entries.load(first, eight);
#pragma unroll
        for (i32 i = 0; i < 4; ++i) {
          const auto column = values.next(first / 4 + i / 2, i % 2);
#pragma unroll
          for (i32 row = 0; row < 2; ++row) {
            float& score = scores[held_as + accumulator_of(row, i)];
            score = Score::pair_in_tile(data, c, head_, queries_[row], column.stage,
                                        positions.distance(row, first / 2 + i), score * scale, column.diagonals[row],
                                        Score::loads_tile ? eight[accumulator_of(row, i)] : 0, column.looked_up[row]);
          }
        }
      };
      if constexpr (Score::is_long_in_tiles) {
#pragma unroll 1
        for (i32 first = 0; first < count; first += 8) {
          apply_to(first, 0);
          rotate<8>(scores);
        }
      } else {
#pragma unroll
        for (i32 first = begin; first < end; first += 8) apply_to(first, first);
      }
    }
  }

 private:
  template <i32 count>
  MASKL_INLINE void apply_by_pairs(const typename Score::Data& data, const Strip<false>& strip, float scale,
                                   float (&scores)[count]) const {
    const Context& c = strip.c;
    const Positions positions(c.sequence.q.offset + strip.first_row, c.sequence.kv.offset + strip.first_column);
#pragma unroll 1
    for (i32 first = strip.begin; first < strip.end; first += 8) {
      float eight[8];
#pragma unroll
      for (i32 i = 0; i < 8; ++i) {
        const i32 row = row_of_accumulator(i), bit = first / 2 + bit_of_accumulator(i);
        eight[i] = Score::pair(data, c, head_, queries_[row], Score::key(data, c, head_, positions.of_bit(bit)),
                               positions.distance(row, bit), scores[strip.begin + i] * scale);
      }
      // As rotate(), within the range.
#pragma unroll
      for (i32 i = 0; i < count; ++i) {
        if (i >= strip.begin && i < strip.end) scores[i] = i + 8 < strip.end ? scores[(i + 8) % count] : eight[i % 8];
      }
    }
  }

  typename Score::Head head_;
  typename Score::Query queries_[2];
};

}  // namespace maskl::device
