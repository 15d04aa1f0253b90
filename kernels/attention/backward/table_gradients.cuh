// How the gradients of a score's reads leave a warp's pairs. What a read's index depends on tells which pairs share an
// element, and those are summed on chip. A square is 16 keys by 16 queries, or eight of a thread's accumulators. Most
// reads by query and key are left to tables/kernel.cuh.
#pragma once

#include "attention/lane.cuh"
#include "attention/softmax.cuh"
#include "language/gradients.cuh"

namespace maskl::device {

constexpr i32 square_accumulators = 8;

/// Counted from the start of the sequence.
struct PlaceOfPairs {
  Context c;
  i32 first_key;
  i32 first_query;
};

template <class Score>
MASKL_INLINE auto tile_view_at(const typename Score::Data& data, const Context& c, i32 q, i32 kv) {
  if constexpr (Score::has_tile) {
    return Score::tile_view(data, c, q, kv);
  } else {
    return nullptr;
  }
}

/// Halves the values that each lane holds, by adding up those of lanes whose numbers differ in `lane_bit`.
template <i32 count>
MASKL_INLINE void fold(Lane lane, float* values, i32 lane_bit) {
  const bool is_upper = (lane.index & lane_bit) != 0;
#pragma unroll
  for (i32 i = 0; i < count / 2; ++i) {
    const float lower = values[i], upper = values[count / 2 + i];
    values[i] = (is_upper ? upper : lower) + __shfl_xor_sync(all_lanes, is_upper ? lower : upper, lane_bit);
  }
}

/// A square's 31 diagonals, by query minus key, each in a lane of its own.
struct SquareDiagonals {
  Lane lane;

  MASKL_INLINE i32 mine() const { return 8 * (lane.index % 4 - 1) - lane.index / 4; }

  MASKL_INLINE float sum(const float* square) const {
    float by_eights[4] = {};
#pragma unroll
    for (i32 bit = 0; bit < 2; ++bit) {
      const float held[3] = {square[accumulator_of(1, bit)],
                             square[accumulator_of(0, bit)] + square[accumulator_of(1, bit + 2)],
                             square[accumulator_of(0, bit + 2)]};
      // Each column moves up by its number, which brings a diagonal into one row of lanes.
      const i32 from_row = lane.row(0) + lane.column(bit);
#pragma unroll
      for (i32 i = 0; i < 3; ++i) {
        const float moved = __shfl_sync(all_lanes, held[i], from_row % 8 * 4 + lane.index % 4);
        if (from_row < 8) {
          by_eights[i] += moved;
        } else {
          by_eights[i + 1] += moved;
        }
      }
    }
    fold<4>(lane, by_eights, 2);
    fold<2>(lane, by_eights, 1);
    return by_eights[0];
  }
};

/// One read's gradient, over a warp's pairs. With `applies_slope`, amounts are still to be multiplied by the read's
/// slope, which is the same for them all.
template <class Score, i32 read, bool applies_slope = false>
class ReadGradient {
  static constexpr Reach reach = Score::reach_of(read);
  static constexpr bool takes_squares =
      reach == Reach::query || reach == Reach::distance || reach == Reach::distance_in_squares;

 public:
  MASKL_INLINE ReadGradient(ExactSums sums, const typename Score::Data& data, const PlaceOfPairs& place)
      : sums_(sums), data_(data), place_(place), head_(Score::head(data, place.c)) {}

  /// A square may come a pair at a time.
  MASKL_INLINE void add_pair(i32 i, float weight, float d_score, float by_read) {
    if constexpr (takes_squares) {
      square_[i] = if_weighted(weight, d_score * by_read);
    } else {
      // Left to itself, the compiler keeps all the conditions until the sum is needed.
      asm volatile("{ .reg .pred p; setp.eq.f32 p, %1, 0f00000000; @!p fma.rn.f32 %0, %2, %3, %0; }"
                   : "+f"(rows_[row_of_accumulator(i)])
                   : "f"(weight), "f"(d_score), "f"(by_read));
    }
  }
  MASKL_INLINE void end_square(i32 first) {
    if constexpr (takes_squares) {
      if (!is_left_to_table_kernel()) add_square(first, square_);
    }
  }

  /// For any reach but a pair's. `first` is the square's first accumulator.
  MASKL_INLINE void add_square(i32 first, const float* amounts) {
    if constexpr (reach == Reach::query) {
      float columns[4];
#pragma unroll
      for (i32 bit = 0; bit < 4; ++bit)
        columns[bit] = amounts[accumulator_of(0, bit)] + amounts[accumulator_of(1, bit)];
      fold<4>(lane_, columns, 16);
      fold<2>(lane_, columns, 8);
      columns[0] += __shfl_xor_sync(all_lanes, columns[0], 4);
      add(at(0, 2 * first + lane_.column(lane_.index / 8)), (lane_.index & 4) == 0 ? columns[0] : 0);
    } else if constexpr (reach == Reach::distance) {
      add(at(0, 2 * first + diagonals_.mine()), diagonals_.sum(amounts));
    } else if constexpr (reach == Reach::distance_in_squares) {
      // Outside the square, a diagonal may read another element.
      add(at(max(-diagonals_.mine(), 0), 2 * first + max(diagonals_.mine(), 0)), diagonals_.sum(amounts));
    } else {
#pragma unroll
      for (i32 i = 0; i < square_accumulators; ++i) rows_[row_of_accumulator(i)] += amounts[i];
    }
  }

  /// For a score that only adds its reads: all of the warp's gradients by the score, which it may move about and back.
  template <i32 count>
  MASKL_INLINE void add_all(float (&amounts)[count]) {
    if constexpr (reach == Reach::distance) {
      if (is_flat<2 * count>()) {
#pragma unroll
        for (i32 i = 0; i < count; ++i) rows_[i % 2] += amounts[i];
        return add(at(0, 0), rows_[0] + rows_[1]);
      }
    }
    if constexpr (reach == Reach::query && count % (2 * square_accumulators) == 0) {
      // Additions take branches, which would keep the shuffles of one sum from hiding under another's.
      float sums[count / (2 * square_accumulators)];
#pragma unroll
      for (i32 i = 0; i < count; i += 2 * square_accumulators)
        sums[i / (2 * square_accumulators)] = column_sum(amounts + i);
#pragma unroll
      for (i32 i = 0; i < count; i += 2 * square_accumulators)
        add(at(0, 2 * i + lane_.column(lane_.index / 4)), sums[i / (2 * square_accumulators)]);
    } else if constexpr (reach == Reach::pair) {
#pragma unroll 1
      for (i32 first = 0; first < count; first += square_accumulators) {
        add_square_of_pairs(first, amounts);
        rotate<square_accumulators>(amounts);
      }
    } else if (!is_left_to_table_kernel()) {
#pragma unroll
      for (i32 first = 0; first < count; first += square_accumulators) add_square(first, amounts + first);
    }
  }

  MASKL_INLINE void finish() {
    if constexpr (reach == Reach::head) add(at(0, 0), rows_[0] + rows_[1]);
    if constexpr (reach == Reach::key) {
      fold<2>(lane_, rows_, 1);
      rows_[0] += __shfl_xor_sync(all_lanes, rows_[0], 2);
      add(at(lane_.row(lane_.index % 2), 0), (lane_.index & 2) == 0 ? rows_[0] : 0);
    }
    run_.finish(sums_);
  }

 private:
  using Read = typename Derived<Score::reads>::Read;

  MASKL_INLINE bool is_left_to_table_kernel() const {
    if constexpr (reach != Reach::distance_in_squares) return false;
    return uniform(!aligns_squares(place_.c.sequence.q.offset, place_.c.sequence.kv.offset));
  }

  /// Counted from the warp's corner. Nothing that is used of it depends on the score.
  MASKL_INLINE Read at(i32 key, i32 query) const {
    const Context& c = place_.c;
    const i32 kv = c.sequence.kv.offset + place_.first_key + key, q = c.sequence.q.offset + place_.first_query + query;
    return Score::derive(data_, c, head_, Score::query(data_, c, head_, q), Score::key(data_, c, head_, kv), kv - q, 0)
        .of[read];
  }

  MASKL_INLINE void add(Read one, float amount) {
    run_.add(sums_, one.gradient, applies_slope ? weighted(amount, one.by_read) : amount);
  }

  /// Two squares have a column for each lane.
  MASKL_INLINE float column_sum(const float* amounts) const {
    float columns[8];
#pragma unroll
    for (i32 bit = 0; bit < 8; ++bit) columns[bit] = amounts[accumulator_of(0, bit)] + amounts[accumulator_of(1, bit)];
    fold<8>(lane_, columns, 16);
    fold<4>(lane_, columns, 8);
    fold<2>(lane_, columns, 4);
    return columns[0];
  }

  /// Whether all diagonals read one element, as those beyond a clamp do.
  template <i32 queries>
  MASKL_INLINE bool is_flat() const {
    const float* const corner = at(0, 0).gradient;
    bool is_alike = true;
#pragma unroll
    for (i32 first = 1 - warp_rows; first < queries; first += warp_size) {
      is_alike &= at(0, min(first + lane_.index, queries - 1)).gradient == corner;
    }
    return __all_sync(all_lanes, is_alike) != 0;
  }

  MASKL_INLINE void add_square_of_pairs(i32 first, const float* amounts) {
    // Those of one diagonal follow each other.
    constexpr i32 order[square_accumulators] = {2, 3, 0, 6, 1, 7, 4, 5};
#pragma unroll
    for (const i32 i : order)
      add(at(lane_.row(row_of_accumulator(i)), 2 * first + lane_.column(bit_of_accumulator(i))), amounts[i]);
  }

  const ExactSums sums_;
  const typename Score::Data& data_;
  const PlaceOfPairs& place_;
  const typename Score::Head head_;
  const Lane lane_;
  const SquareDiagonals diagonals_{lane_};
  GradientRun run_;
  float rows_[2] = {};
  float square_[square_accumulators];
};

MASKL_INLINE constexpr bool is_summed_by_squares(Reach reach) { return reach != Reach::pair; }

template <class Score>
MASKL_INLINE constexpr i32 count_reads_by_pairs() {
  i32 count = 0;
  for (i32 read = 0; read < Score::reads; ++read) count += is_summed_by_squares(Score::reach_of(read)) ? 0 : 1;
  return count;
}

/// Of the reads from `read` on, those that are summed by squares.
template <class Score, i32 read = 0, bool exists = (read < Score::reads && read < most_classified_reads)>
struct SquareGradients {
  MASKL_INLINE SquareGradients(ExactSums sums, const typename Score::Data& data, const PlaceOfPairs& place)
      : mine(sums, data, place), rest(sums, data, place) {}

  MASKL_INLINE void add_pair(i32 i, float weight, float d_score, const Derived<Score::reads>& score) {
    if constexpr (is_summed_by_squares(Score::reach_of(read)))
      mine.add_pair(i, weight, d_score, score.of[read].by_read);
    rest.add_pair(i, weight, d_score, score);
  }
  MASKL_INLINE void end_square(i32 first) {
    mine.end_square(first);
    rest.end_square(first);
  }
  MASKL_INLINE void finish() {
    if constexpr (is_summed_by_squares(Score::reach_of(read))) mine.finish();
    rest.finish();
  }

  ReadGradient<Score, read> mine;
  SquareGradients<Score, read + 1> rest;
};

template <class Score, i32 read>
struct SquareGradients<Score, read, false> {
  MASKL_INLINE SquareGradients(ExactSums, const typename Score::Data&, const PlaceOfPairs&) {}
  MASKL_INLINE void add_pair(i32, float, float, const Derived<Score::reads>&) {}
  MASKL_INLINE void end_square(i32) {}
  MASKL_INLINE void finish() {}
};

/// For a score that only adds its reads, whose gradients are then the score's own, times a slope for each head.
template <class Score, i32 read = 0, i32 count>
MASKL_INLINE void add_to_added_reads(ExactSums sums, const typename Score::Data& data, const PlaceOfPairs& place,
                                     float (&d_scores)[count]) {
  if constexpr (read < Score::reads) {
    ReadGradient<Score, read, true> gradient(sums, data, place);
    gradient.add_all(d_scores);
    gradient.finish();
    add_to_added_reads<Score, read + 1>(sums, data, place, d_scores);
  }
}

}  // namespace maskl::device
