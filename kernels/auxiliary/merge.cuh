// Merges two partial results, a warp to a row. A lane writes only elements that it has read, so it works in place.
#pragma once

#include "abi/merge.h"
#include "ptx/common.cuh"

namespace maskl::device {

/// How many elements a lane takes at a time, warp_size apart. Loading several before storing hides their latency.
constexpr i32 merged_at_once = 4;

struct MergeRow {
  const MergeTensor& tensor;
  i64 start;

  MASKL_INLINE float get(i32 d) const {
    const i64 index = start + d * tensor.dim_stride;
    if (tensor.format == MergeTensor::f32) return static_cast<const float*>(tensor.data)[index];
    const u32 bits = static_cast<const unsigned short*>(tensor.data)[index];
    return (tensor.format == MergeTensor::bf16 ? unpack<BF16>(bits) : unpack<F16>(bits)).x;
  }

  MASKL_INLINE void set(i32 d, float value) const {
    const i64 index = start + d * tensor.dim_stride;
    if (tensor.format == MergeTensor::f32) {
      static_cast<float*>(tensor.data)[index] = value;
    } else {
      const u32 pair = tensor.format == MergeTensor::bf16 ? pack<BF16>(value, 0) : pack<F16>(value, 0);
      static_cast<unsigned short*>(tensor.data)[index] = static_cast<unsigned short>(pair);
    }
  }
};

extern "C" __global__ void maskl_merge(const MergeArguments arguments) {
  const u32 row = blockIdx.x * (blockDim.x / warp_size) + threadIdx.x / warp_size;
  if (row >= arguments.rows) return;
  const MergeWeights weights = weights_of(arguments, row);
  const MergeRow first{arguments.first.out, start_of(arguments.first.out, arguments, row)};
  const MergeRow second{arguments.second.out, start_of(arguments.second.out, arguments, row)};
  const MergeRow merged{arguments.merged.out, start_of(arguments.merged.out, arguments, row)};
  for (i32 begin = lane_index(); begin < arguments.dim; begin += merged_at_once * warp_size) {
    float sums[merged_at_once]{};
#pragma unroll
    for (i32 i = 0; i < merged_at_once; ++i) {
      const i32 d = begin + i * warp_size;
      if (d < arguments.dim) sums[i] = weighted_sum(weights, first.get(d), second.get(d));
    }
#pragma unroll
    for (i32 i = 0; i < merged_at_once; ++i) {
      const i32 d = begin + i * warp_size;
      if (d < arguments.dim) merged.set(d, sums[i]);
    }
  }
  // Every lane has read the parts' lse before one overwrites it.
  __syncwarp();
  if (lane_index() == 0 && arguments.merged.lse.data != nullptr) lse_of(arguments.merged, arguments, row) = weights.lse;
}

}  // namespace maskl::device
