// A mask's pairs as bits, in the order in which a warp's mma accumulators hold a 16 x 128 block of scores.
#pragma once

#include "ptx/fragments.cuh"

namespace maskl::device {

/// The positions of a thread's rows and columns.
class Positions {
 public:
  MASKL_INLINE Positions(i32 first_row, i32 first_column)
      : row_(first_row + row_in_warp(0)), column_(first_column + column_of_bit(0)) {}

  MASKL_INLINE i32 of_row(i32 which) const { return row_ + 8 * which; }
  MASKL_INLINE i32 of_bit(i32 bit) const { return column_ + (8 * (bit / 2) + bit % 2); }
  /// Column minus row. Rows are 8 apart, as columns are, so nearly half of a thread's pairs repeat another's, and what
  /// depends on it alone is computed once for both.
  MASKL_INLINE i32 distance(i32 row, i32 bit) const { return (column_ - row_) + (8 * (bit / 2 - row) + bit % 2); }

 private:
  i32 row_;
  i32 column_;
};

/// A thread holds 32 columns of two rows: lane / 4, and the one 8 below it.
struct PairBits {
  u32 rows[2];

  MASKL_INLINE bool has(i32 row, i32 bit) const { return (rows[row] & (1U << bit)) != 0; }
  MASKL_INLINE PairBits operator&(PairBits other) const { return {rows[0] & other.rows[0], rows[1] & other.rows[1]}; }
  /// Drops the pairs of all but the warp's first `count` rows.
  MASKL_INLINE void keep_rows(i32 count) {
    if (row_in_warp(0) >= count) rows[0] = 0;
    if (row_in_warp(1) >= count) rows[1] = 0;
  }
};

/// This thread's bits for the columns below `columns`.
MASKL_INLINE u32 bits_below(i32 columns) {
  const i32 beyond_first = columns - column_of_bit(0);
  return low_bits(2 * (beyond_first >> 3) + min(beyond_first & 7, 2));
}

/// Evaluates the block whose corner is (queries.first, keys.first). Pairs beyond the intervals repeat the last ones
/// inside, so the block keeps or drops something exactly when its part inside does. Bits not `wanted` are 0.
template <class Mask, i32 unroll, i32 columns = tile_keys>
MASKL_INLINE PairBits evaluate_pairs(const typename Mask::Data& data, const Context& c, Interval queries, Interval keys,
                                     u32 wanted = all_lanes) {
  const auto head = Mask::head(data, c);
  const auto upper = Mask::query(data, c, head, min(queries.first + row_in_warp(0), queries.last));
  const auto lower = Mask::query(data, c, head, min(queries.first + row_in_warp(1), queries.last));
  PairBits bits{};
#pragma unroll unroll
  for (i32 bit = 0; bit < columns / words_per_query; ++bit) {
    if (wanted != all_lanes && (wanted >> bit & 1) == 0) continue;
    const auto key = Mask::key(data, c, head, min(keys.first + column_of_bit(bit), keys.last));
    if (Mask::pair(data, c, head, upper, key)) bits.rows[0] |= 1U << bit;
    if (Mask::pair(data, c, head, lower, key)) bits.rows[1] |= 1U << bit;
  }
  return bits;
}

}  // namespace maskl::device
