// Copies a tensor with any strides to or from one that attention kernels can take.
#pragma once

#include "ptx/common.cuh"

namespace maskl::device {

template <class Bits>
MASKL_INLINE void restride_row(const RestrideArguments& args, i64 index) {
  const i32 row = static_cast<i32>(index % args.rows);
  const i32 head = static_cast<i32>(index / args.rows % args.heads);
  const i32 outer = static_cast<i32>(index / args.rows / args.heads);
  const Bits* from = row_of<Bits>(args.from.rows, outer, head, row);
  Bits* to = row_of<Bits>(args.to.rows, outer, head, row);
  for (i32 i = lane_index(); i < args.to.dim; i += warp_size) {
    to[i * args.to.dim_stride] = i < args.from.dim ? from[i * args.from.dim_stride] : Bits{};
  }
}

/// A warp for each row. Dims that the source lacks become zeros.
MASKL_INLINE void restride_kernel(const RestrideArguments& args) {
  const i64 index = static_cast<i64>(blockIdx.x) * (blockDim.x / warp_size) + threadIdx.x / warp_size;
  if (index >= args.all_rows) return;
  if (args.element_bytes == 1) restride_row<unsigned char>(args, index);
  if (args.element_bytes == 2) restride_row<unsigned short>(args, index);
  if (args.element_bytes == 4) restride_row<u32>(args, index);
}

}  // namespace maskl::device
