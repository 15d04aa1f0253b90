// Between a Tiling's slots and the pieces of sequences that they stand for.
#pragma once

#include "ptx/common.cuh"

namespace maskl::device {

struct Piece {
  i32 b;
  i32 index;  ///< Within its sequence. For an unused slot it lies outside the sequence.
};

MASKL_INLINE i32 first_slot(const Axis& axis, const Tiling& tiling, i32 b) {
  return axis.starts != nullptr ? start_of(axis, b) / tiling.size + b : b * tiling.per_sequence;
}

/// The last number below `count` that is reached, or 0. A whole warp searches, 32 ways at a time.
template <class Reached>
MASKL_INLINE i32 last_reached(i32 count, Reached reached) {
  i32 found = 0;
  while (count > 1) {
    const i32 step = ceil_div(count, warp_size);
    const i32 probe = lane_index() * step;
    const i32 skipped = highest_bit(__ballot_sync(all_lanes, probe < count && reached(found + probe)) | 1) * step;
    found += skipped;
    count = min(step, count - skipped);
  }
  return found;
}

/// Called by a whole warp.
MASKL_INLINE Piece piece_at(i32 sequences, const Axis& axis, const Tiling& tiling, i32 slot) {
  if (axis.starts == nullptr) return {slot / tiling.per_sequence, slot % tiling.per_sequence};
  const i32 b = last_reached(sequences, [&](i32 other) { return first_slot(axis, tiling, other) <= slot; });
  return {b, slot - first_slot(axis, tiling, b)};
}

MASKL_INLINE bool is_inside(const Extent& extent, i32 size, i32 index) {
  return index >= 0 && index < ceil_div(extent.len, size);
}

/// The positions of a piece that is inside its sequence.
MASKL_INLINE Interval interval_of(const Extent& extent, i32 size, i32 index) {
  const i32 first = index * size;
  return {extent.offset + first, extent.offset + first + min(size, extent.len - first) - 1};
}

}  // namespace maskl::device
