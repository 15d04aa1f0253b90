// Between a Tiling's slots and the pieces of sequences that they stand for.
#pragma once

#include "common.cuh"

namespace maskl::device {

struct Piece {
  i32 b;
  i32 index;  ///< Within its sequence. For an unused slot it lies outside the sequence.
};

MASKL_INLINE i32 first_slot(const Axis& axis, const Tiling& tiling, i32 b) {
  return axis.starts != nullptr ? start_of(axis, b) / tiling.size + b : b * tiling.per_sequence;
}

/// Called by a whole warp, which searches a packed batch 32 ways at a time.
MASKL_INLINE Piece piece_at(const Grid& grid, const Axis& axis, const Tiling& tiling, i32 slot) {
  if (axis.starts == nullptr) return {slot / tiling.per_sequence, slot % tiling.per_sequence};
  i32 b = 0;
  for (i32 candidates = grid.sequences; candidates > 1;) {
    const i32 step = ceil_div(candidates, warp_size);
    const i32 probe = lane_index() * step;
    const bool reached = probe < candidates && first_slot(axis, tiling, b + probe) <= slot;
    const i32 skipped = highest_bit(__ballot_sync(all_lanes, reached) | 1) * step;
    b += skipped;
    candidates = min(step, candidates - skipped);
  }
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
