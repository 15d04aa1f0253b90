// How the gradients of a score's reads leave a warp's pairs. What a read's index depends on tells which pairs share an
// element, and those are summed on chip. A square is 16 keys by 16 queries, or eight of a thread's accumulators.
#pragma once

#include "attention/backward/lane.cuh"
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
  /// The lane that has the diagonal of this thread's accumulator i.
  MASKL_INLINE i32 lane_of(i32 i) const {
    const i32 from_first = lane.column(bit_of_accumulator(i)) - lane.row(row_of_accumulator(i)) + 15;
    return 4 * (7 - from_first % 8) + from_first / 8;
  }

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

 public:
  MASKL_INLINE ReadGradient(const ExactSums& sums, const typename Score::Data& data, const PlaceOfPairs& place)
      : sums_(sums), data_(data), place_(place), head_(Score::head(data, place.c)) {}

  /// For any reach but a pair's or a tile's. `first` is the square's first accumulator.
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
    if constexpr (reach == Reach::tile) {
      if (sums_.digits == nullptr) return add_tile(amounts);
    }
    if constexpr (reach == Reach::head || reach == Reach::key) {
#pragma unroll
      for (i32 first = 0; first < count; first += square_accumulators) add_square(first, amounts + first);
    } else {
#pragma unroll(reach == Reach::query || reach == Reach::distance ? count : 1)
      for (i32 first = 0; first < count; first += square_accumulators) {
        if constexpr (reach == Reach::tile || reach == Reach::pair) {
          add_square_of_pairs(first, amounts);
        } else {
          add_square(first, amounts);
        }
        rotate<square_accumulators>(amounts);
      }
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

  template <i32 count>
  MASKL_INLINE void add_tile(const float (&amounts)[count]) const {
    const Context& c = place_.c;
    const auto tile = Score::tile_view(data_, c, c.sequence.q.offset + place_.first_query + lane_.column(0),
                                       c.sequence.kv.offset + place_.first_key + lane_.row(0));
    const float slope = at(0, 0).by_read;
    const auto add = [&](const float* sum, i32 i) {
      asm volatile("red.global.add.f32 [%0], %1;" ::"l"(sum), "f"(amounts[i] * slope));
    };
    // An addition under a condition takes a branch, so strips that lie wholly inside the table have their own code.
    const bool is_inside =
        u64{tile.first_query} + (2 * count - 7) < tile.queries && u64{tile.first_key} + 8 < tile.keys;
    if (__all_sync(all_lanes, is_inside) != 0) {
      const float* sums = tile.gradient + (u64{tile.first_query} * tile.keys + tile.first_key);
#pragma unroll
      for (i32 bit = 0; bit < count / 2; ++bit) {
        add(sums, accumulator_of(0, bit));
        add(sums + 8, accumulator_of(1, bit));
        sums = opaque(sums + u64{tile.keys} * (bit % 2 == 0 ? 1 : 7));
      }
      return;
    }
#pragma unroll
    for (i32 i = 0; i < count; ++i) {
      const i32 bit = bit_of_accumulator(i), key = 8 * row_of_accumulator(i);
      const u32 row = tile.row(8 * (bit / 2) + bit % 2);
      if (row < tile.entries(key).len) add(tile.gradient + (u64{row} * tile.keys + tile.column(key)), i);
    }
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

  /// Many an index that is no function of the distance is one within most squares: by blocks, or by the axes of an
  /// image.
  MASKL_INLINE void add_square_of_pairs(i32 first, const float* amounts) {
    const i32 diagonal = min(diagonals_.mine(), warp_rows - 1);
    const Read of_diagonal = at(max(-diagonal, 0), 2 * first + max(diagonal, 0));
    Read reads[square_accumulators];
    bool is_alike = reach == Reach::pair;
#pragma unroll
    for (i32 i = 0; i < square_accumulators; ++i) {
      reads[i] = at(lane_.row(row_of_accumulator(i)), 2 * first + lane_.column(bit_of_accumulator(i)));
      if constexpr (reach == Reach::pair) {
        is_alike &= reinterpret_cast<u64>(reads[i].gradient) ==
                    __shfl_sync(all_lanes, reinterpret_cast<u64>(of_diagonal.gradient), diagonals_.lane_of(i));
      }
    }
    if (reach == Reach::pair && __all_sync(all_lanes, is_alike) != 0) return add(of_diagonal, diagonals_.sum(amounts));
    // Those of one diagonal follow each other.
    constexpr i32 order[square_accumulators] = {2, 3, 0, 6, 1, 7, 4, 5};
#pragma unroll
    for (const i32 i : order) add(reads[i], amounts[i]);
  }

  const ExactSums& sums_;
  const typename Score::Data& data_;
  const PlaceOfPairs& place_;
  const typename Score::Head head_;
  const Lane lane_;
  const SquareDiagonals diagonals_{lane_};
  GradientRun run_;
  float rows_[2] = {};
};

MASKL_INLINE constexpr bool is_summed_by_squares(Reach reach) { return reach != Reach::tile && reach != Reach::pair; }

template <class Score>
MASKL_INLINE constexpr i32 count_reads_by_pairs() {
  i32 count = 0;
  for (i32 read = 0; read < Score::reads; ++read) count += is_summed_by_squares(Score::reach_of(read)) ? 0 : 1;
  return count;
}

/// Of the reads from `read` on, those that are summed by squares.
template <class Score, i32 read = 0, bool exists = (read < Score::reads && read < most_classified_reads)>
struct SquareGradients {
  MASKL_INLINE SquareGradients(const ExactSums& sums, const typename Score::Data& data, const PlaceOfPairs& place)
      : mine(sums, data, place), rest(sums, data, place) {}

  MASKL_INLINE void add(i32 first, const float (&amounts)[most_classified_reads][square_accumulators]) {
    if constexpr (is_summed_by_squares(Score::reach_of(read))) mine.add_square(first, amounts[read]);
    rest.add(first, amounts);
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
  MASKL_INLINE SquareGradients(const ExactSums&, const typename Score::Data&, const PlaceOfPairs&) {}
  MASKL_INLINE void add(i32, const float (&)[most_classified_reads][square_accumulators]) {}
  MASKL_INLINE void finish() {}
};

/// For a score that only adds its reads, whose gradients are then the score's own, times a slope for each head.
template <class Score, i32 read = 0, i32 count>
MASKL_INLINE void add_to_added_reads(const ExactSums& sums, const typename Score::Data& data, const PlaceOfPairs& place,
                                     float (&d_scores)[count]) {
  if constexpr (read < Score::reads) {
    ReadGradient<Score, read, true> gradient(sums, data, place);
    gradient.add_all(d_scores);
    gradient.finish();
    add_to_added_reads<Score, read + 1>(sums, data, place, d_scores);
  }
}

}  // namespace maskl::device
