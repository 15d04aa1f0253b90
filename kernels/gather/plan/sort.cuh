// Puts each list's runs roughly in the order of their keys.
#pragma once

#include "abi/gather.h"
#include "ptx/common.cuh"

namespace maskl::device {

/// A block of one warp for each list. It is a stable counting sort, in which each lane keeps one bucket.
MASKL_INLINE void sort_runs_kernel(const ListPlan& plan) {
  __shared__ i32 held[most_sorted_runs];
  const i32 count = plan.lists[blockIdx.x].runs, lane = lane_index();
  if (count < 2) return;
  i32* runs = plan.runs + i64{blockIdx.x} * plan.room;
  i32 least_key = position_limit, greatest_key = -position_limit;
#pragma unroll 16
  for (i32 i = lane; i < count; i += warp_size) {
    const i32 key = held[i] = runs[i];
    least_key = min(least_key, key);
    greatest_key = max(greatest_key, key);
  }
  least_key = -warp_max(-least_key);
  const float buckets_per_key = warp_size / static_cast<float>(warp_max(greatest_key) - least_key + 1);
  const auto bucket_of = [&](i32 i) {
    return i < count ? min(static_cast<i32>(static_cast<float>(held[i] - least_key) * buckets_per_key), warp_size - 1)
                     : 0;
  };
  const auto lanes_in_my_bucket = [&](i32 first, i32 bucket) {
    u32 lanes = low_bits(count - first);
#pragma unroll
    for (i32 bit = 1; bit < warp_size; bit *= 2)
      lanes &= __ballot_sync(all_lanes, bucket & bit) ^ ((lane & bit) != 0 ? 0 : all_lanes);
    return lanes;
  };

  i32 size = 0;
#pragma unroll 4
  for (i32 first = 0; first < count; first += warp_size)
    size += __popc(lanes_in_my_bucket(first, bucket_of(first + lane)));
  i32 next = warp_prefix_sum(size) - size;
  __syncwarp();
#pragma unroll 4
  for (i32 first = 0; first < count; first += warp_size) {
    const i32 bucket = bucket_of(first + lane);
    const u32 lanes = lanes_in_my_bucket(first, bucket);
    const i32 place =
        __shfl_sync(all_lanes, next, bucket) + __popc(__shfl_sync(all_lanes, lanes, bucket) & low_bits(lane));
    if (first + lane < count) runs[place] = held[first + lane];
    next += __popc(lanes);
  }
}

}  // namespace maskl::device
