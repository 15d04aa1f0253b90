// The score, for a warp's 16 queries of one head and some keys in order. `first_row` and `first_column` count from the
// start of the sequence.
#pragma once

#include "attention/softmax.cuh"

namespace maskl::device {

/// A strip has only 15 more diagonals than columns. Each lane computes one in 32, and takes its own from the others.
template <class Score>
class Diagonals {
 public:
  using Two = typename Score::Diagonal[2];

  MASKL_INLINE Diagonals(const typename Score::Data& data, const Context& c, const typename Score::Head& head, i32 q,
                         i32 kv)
      : data_(data), c_(c), head_(head), q_(q), kv_(kv) {}

  /// For a thread's two columns among the eight of `group`, in its second row; which are those of the group before, in
  /// its first row. Groups are asked for in order, from any.
  MASKL_INLINE void find(i32 group, bool is_first, Two& to) {
    if constexpr (Score::has_diagonals) {
      // The threads' diagonals in three groups span 31.
      if (is_first || group % 3 == 0)
        mine_ = Score::diagonal(data_, c_, head_, q_, kv_ + group / 3 * 24 - 15 + lane_index());
      const i32 lane = column_of_bit(0) - row_in_warp(0) + 7 + group % 3 * 8;
      to[0] = from_lane(mine_, lane);
      to[1] = from_lane(mine_, lane + 1);
    }
  }

 private:
  const typename Score::Data& data_;
  const Context& c_;
  const typename Score::Head& head_;
  const i32 q_, kv_;
  typename Score::Diagonal mine_;
};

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
      const i32 q = c.sequence.q.offset + first_row, kv = c.sequence.kv.offset + first_column;
      Diagonals<Score> diagonals(data, c, head_, q, kv);
      typename Diagonals<Score>::Two by_row[2];
      diagonals.find(begin / 4, true, by_row[0]);
      // Of eight accumulators, which are held from `held_as` on.
      const auto apply_to = [&](i32 first, i32 held_as) {
        const Positions positions(q, kv);
        float eight[8];
        entries.load(first, eight);
#pragma unroll
        for (i32 i = 0; i < 4; ++i) {
          const i32 bit = first / 2 + i;
          if (i % 2 == 0) {
            by_row[1][0] = by_row[0][0], by_row[1][1] = by_row[0][1];
            diagonals.find(bit / 2 + 1, false, by_row[0]);
          }
          const auto key = Score::key(data, c, head_, positions.of_bit(bit));
#pragma unroll
          for (i32 row = 0; row < 2; ++row) {
            float& score = scores[held_as + accumulator_of(row, i)];
            score = Score::pair_in_tile(data, c, head_, queries_[row], key, positions.distance(row, bit), score * scale,
                                        by_row[row][i % 2], Score::loads_tile ? eight[accumulator_of(row, i)] : 0);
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
  typename Score::Head head_;
  typename Score::Query queries_[2];
};

}  // namespace maskl::device
