// How the audit's warps share out their work.
#pragma once

#include "abi/audit_launch.h"
#include "ptx/common.cuh"

namespace maskl::device {

/// One of `count` warps that do something together.
struct Share {
  i32 index;
  i32 count;

  MASKL_INLINE u32 first_lane() const { return index * warp_size + lane_index(); }
  MASKL_INLINE u32 lanes() const { return count * warp_size; }
};

MASKL_INLINE Share share_of_grid() {
  return {static_cast<i32>(blockIdx.x) * audit_warps + warp_index(), static_cast<i32>(gridDim.x) * audit_warps};
}

}  // namespace maskl::device
