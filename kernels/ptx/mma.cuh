// A warp's 16 x 8 x 16 matrix product.
#pragma once

#include "ptx/common.cuh"

namespace maskl::device {

template <class Element>
constexpr bool has_tensor_cores = is_same<Element, F16> || (is_same<Element, BF16> && instruction_set >= 80);

/// d += a b, where d is four accumulators, and a four registers.
template <class Element>
MASKL_INLINE void multiply_add(float* d, const u32* a, u32 b0, u32 b1) {
#define MASKL_D "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
#define MASKL_MMA(type)                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : MASKL_D                                                              \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (is_same<Element, BF16>) {
    MASKL_MMA("bf16");
  } else if constexpr (instruction_set >= 80) {
    MASKL_MMA("f16");
  } else {
#pragma unroll
    for (i32 half = 0; half < 2; ++half) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : MASKL_D
          : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half == 0 ? b0 : b1));
    }
  }
#undef MASKL_MMA
#undef MASKL_D
}

}  // namespace maskl::device
