// Tries the pairs of a reordered mask one condition at a time. In a box or a group, each condition sees few different
// queries, so it is evaluated once for each of those, and its bits are copied to the rows that are alike.
#pragma once

#include "ptx/common.cuh"

namespace maskl::device {

constexpr i32 factored_rows = 2 * warp_size;

/// Stands for the factors of a mask that is not tried in this way.
struct NoFactors {
  static constexpr bool exist = false;
};

/// A lane's two rows of a band, 32 apart, as the plan stores them.
struct RowBits {
  u32 words[2][words_per_query];

  template <class Combine>
  MASKL_INLINE RowBits with(const RowBits& other, Combine combine) const {
    RowBits result;
#pragma unroll
    for (i32 i = 0; i < 2 * words_per_query; ++i)
      result.words[i / 4][i % 4] = combine(words[i / 4][i % 4], other.words[i / 4][i % 4]);
    return result;
  }
  MASKL_INLINE RowBits operator&(const RowBits& other) const {
    return with(other, [](u32 x, u32 y) { return x & y; });
  }
  MASKL_INLINE RowBits operator|(const RowBits& other) const {
    return with(other, [](u32 x, u32 y) { return x | y; });
  }
  MASKL_INLINE RowBits operator~() const {
    return with(*this, [](u32 x, u32) { return ~x; });
  }
};

/// Of the band whose corner is (rows.first, columns.first). Pairs beyond the intervals repeat the last ones inside.
template <class Factor, class Data>
MASKL_INLINE RowBits bits_of_factor(const Data& d, const Context& c, Interval rows, Interval columns) {
  const i32 lane = lane_index();
  typename Factor::OfColumn my_columns[words_per_query];
#pragma unroll
  for (i32 word = 0; word < words_per_query; ++word)
    my_columns[word] = Factor::of_column(d, c, min(columns.first + 8 * (lane / 2) + 2 * word + lane % 2, columns.last));
  const typename Factor::OfRow upper = Factor::of_row(d, c, min(rows.first + lane, rows.last));
  const typename Factor::OfRow lower = Factor::of_row(d, c, min(rows.first + warp_size + lane, rows.last));

  RowBits bits{};
  const auto try_row = [&](const typename Factor::OfRow& row, bool is_upper, bool is_lower) {
#pragma unroll
    for (i32 word = 0; word < words_per_query; ++word) {
      const u32 kept = __ballot_sync(all_lanes, Factor::keeps(d, c, row, my_columns[word]));
      if (is_upper) bits.words[0][word] = kept;
      if (is_lower) bits.words[1][word] = kept;
    }
  };
  // Where the first row has no like, few have, and searching for them would take longer than trying all.
  if (__popc(__ballot_sync(all_lanes, Factor::are_alike(upper, from_lane(upper, 0)))) == 1) {
#pragma unroll 2
    for (i32 other = 0; other < warp_size; ++other) {
      try_row(from_lane(upper, other), other == lane, false);
      try_row(from_lane(lower, other), false, other == lane);
    }
    return bits;
  }
#pragma unroll 1
  for (u32 upper_left = all_lanes, lower_left = all_lanes; (upper_left | lower_left) != 0;) {
    const auto row = from_lane(upper_left != 0 ? upper : lower, highest_bit(upper_left != 0 ? upper_left : lower_left));
    const bool is_upper = Factor::are_alike(upper, row), is_lower = Factor::are_alike(lower, row);
    try_row(row, is_upper, is_lower);
    upper_left &= ~__ballot_sync(all_lanes, is_upper);
    lower_left &= ~__ballot_sync(all_lanes, is_lower);
  }
  return bits;
}

}  // namespace maskl::device
