// Copies a batch's lengths into a plan that was made for a capacity.
#pragma once

#include "abi/held_lengths.h"
#include "ptx/warp.cuh"

namespace maskl::device {

/// One block.
MASKL_INLINE void hold_kernel(const HoldArguments& args) {
  __shared__ Reach furthest;
  if (threadIdx.x == 0) furthest = {};
  Reach mine{};
  for (i32 b = static_cast<i32>(threadIdx.x); b < args.held.sequences; b += holding_threads) {
    const Reach one = hold_sequence(args, b);
    mine = {max(mine.sequences, one.sequences), max(mine.q_rows, one.q_rows), max(mine.kv_rows, one.kv_rows)};
  }
  mine = {warp_max(mine.sequences), warp_max(mine.q_rows), warp_max(mine.kv_rows)};
  __syncthreads();
  if (lane_index() == 0) {
    atomicMax(&furthest.sequences, mine.sequences);
    atomicMax(&furthest.q_rows, mine.q_rows);
    atomicMax(&furthest.kv_rows, mine.kv_rows);
  }
  __syncthreads();
  if (threadIdx.x == 0) *args.reach = furthest;
}

}  // namespace maskl::device
