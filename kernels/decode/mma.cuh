// A warp's 16 x 8 x 16 matrix product, and the copies that feed it.
#pragma once

#include "shared_memory.cuh"

namespace maskl::device {

/// d += a b, where d is four accumulators, and a four registers.
template <class Element>
MASKL_INLINE void multiply_add(float* d, const u32* a, u32 b0, u32 b1) {
#define MASKL_MMA(type)                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "  \
      "{%0, %1, %2, %3};"                                    \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (is_same<Element, BF16>) {
    MASKL_MMA("bf16");
  } else {
    MASKL_MMA("f16");
  }
#undef MASKL_MMA
}

/// Starts copying one chunk, or with a null source filling it with zeros. `somewhere` is any valid address.
MASKL_INLINE void copy_chunk(u32 to, const char* from, i32 offset, const void* somewhere) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to),
               "l"(from != nullptr ? from + offset : somewhere), "r"(from != nullptr ? chunk_bytes : 0)
               : "memory");
}

MASKL_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <i32 still_running>
MASKL_INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(still_running) : "memory");
}

}  // namespace maskl::device
