// How every attention kernel gets the pairs that a strip of 16 rows keeps in a partial tile: from the plan, or from the
// mask if the plan had no room. Rows and columns are the plan's, and count from the start of the sequence.
#pragma once

#include "plan/pair_bits.cuh"

namespace maskl::device {

MASKL_INLINE bool has_stored_bits(const Plan& plan, u32 slot) { return slot < static_cast<u32>(plan.capacity); }

/// Of a tile's rows from `row_in_tile` on.
MASKL_INLINE u32* stored_bits_at(const Plan& plan, u32 slot, i32 row_in_tile = 0) {
  return plan.bits + (static_cast<i64>(slot) * plan.grid.rows.size + row_in_tile) * words_per_query;
}

/// `read` takes the address of one of this thread's words, in the plan or in a copy of the strip.
template <class Read>
MASKL_INLINE PairBits read_strip(const u32* strip, Read read) {
  return {read(strip + lane_index()), read(strip + warp_size + lane_index())};
}
MASKL_INLINE PairBits read_strip(const u32* strip) {
  return read_strip(strip, [](const u32* word) { return __ldg(word); });
}

template <class Mask, i32 columns, i32 unroll = 1>
MASKL_INLINE PairBits evaluate_strip(const typename Mask::Data& data, const Context& c, i32 first_row,
                                     i32 first_column) {
  const Extent &rows = c.sequence.q, &across = c.sequence.kv;
  return evaluate_pairs<Mask, unroll, columns>(data, c, {rows.offset + first_row, rows.offset + rows.len - 1},
                                               {across.offset + first_column, across.offset + across.len - 1});
}

/// The pairs of a strip's first `columns` columns.
MASKL_INLINE PairBits pairs_below(i32 columns) {
  const u32 bits = bits_below(columns);
  return {bits, bits};
}

}  // namespace maskl::device
