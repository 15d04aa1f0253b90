// Reads MLA's fp8 rows. Kernels address them as rows of bf16, and v is the front of k.
#pragma once

#include "abi/scaled_rows.h"
#include "ptx/common.cuh"

namespace maskl::device {

MASKL_INLINE const char* bytes_of(const void* row) { return static_cast<const char*>(row); }

/// Eight e4m3 times their scale, as bf16.
MASKL_INLINE uint4 scale_eight(uint2 bytes, float scale) {
  const auto two = [&](u32 pair) {
    const float2 values = unpack<F16>(widen<F16, E4M3>(pair));
    return pack<BF16>(values.x * scale, values.y * scale);
  };
  return {two(bytes.x), two(bytes.x >> 16), two(bytes.y), two(bytes.y >> 16)};
}

MASKL_INLINE float scale_at(const void* row, u32 column) {
  return __ldg(reinterpret_cast<const float*>(bytes_of(row) + scaled_row::scales_at) + column / scaled_row::group);
}

/// Where the tail would be if all of the row were bf16, so that it can be indexed by its true columns.
MASKL_INLINE const BF16* row_of_tail(const void* row) {
  return reinterpret_cast<const BF16*>(bytes_of(row) + scaled_row::tail_at) - scaled_row::values;
}

/// The eight columns from `column` on, as bf16.
MASKL_INLINE uint4 scaled_chunk(const void* row, u32 column) {
  if (column >= scaled_row::values) return __ldg(reinterpret_cast<const uint4*>(row_of_tail(row) + column));
  return scale_eight(__ldg(reinterpret_cast<const uint2*>(bytes_of(row) + column)), scale_at(row, column));
}

MASKL_INLINE float scaled_element(const void* row, u32 column) {
  if (column >= scaled_row::values) return to_float(row_of_tail(row)[column]);
  return unpack<BF16>(pack<BF16>(to_float(static_cast<const E4M3*>(row)[column]) * scale_at(row, column), 0)).x;
}

}  // namespace maskl::device
