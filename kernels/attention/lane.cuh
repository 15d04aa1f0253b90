// A thread's place in its warp, for code that runs between products.
#pragma once

#include "ptx/fragments.cuh"

namespace maskl::device {

/// What follows from it is worked out where it is made. What follows from lane_index() is worked out before the loop
/// over steps, and holds registers throughout it, or spills.
struct Lane {
  i32 index;

  MASKL_INLINE Lane() {
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(index));
    __builtin_assume(index >= 0 && index < warp_size);
  }

  MASKL_INLINE i32 row(i32 which) const { return index / QuadLayout::row_lanes + 8 * which; }
  MASKL_INLINE i32 column(i32 bit) const { return 8 * (bit / 2) + 2 * (index % QuadLayout::row_lanes) + bit % 2; }
};

}  // namespace maskl::device
