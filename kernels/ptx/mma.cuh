// A warp's 16 x 8 matrix product, by mma.sync.
#pragma once

#include "ptx/fragments.cuh"

namespace maskl::device {

/// multiply_add() is d += a b, where d is four accumulators, a four registers and b two.
template <class Element>
struct Mma;

#define MASKL_D "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
#define MASKL_MMA(shape, type)                                               \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : MASKL_D                                                              \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

template <>
struct Mma<BF16> {
  using Layout = QuadLayout;
  static constexpr i32 depth = product_depth;
  static constexpr bool exists = instruction_set >= 80;

  static MASKL_INLINE void multiply_add(float* d, const u32* a, u32 b0, u32 b1) { MASKL_MMA("m16n8k16", "bf16"); }
};

template <>
struct Mma<F16> {
  using Layout = QuadLayout;
  static constexpr i32 depth = product_depth;
  static constexpr bool exists = true;

  static MASKL_INLINE void multiply_add(float* d, const u32* a, u32 b0, u32 b1) {
    if constexpr (instruction_set >= 80) {
      MASKL_MMA("m16n8k16", "f16");
    } else {
#pragma unroll
      for (i32 half = 0; half < 2; ++half) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : MASKL_D
            : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half == 0 ? b0 : b1));
      }
    }
  }
};

/// In TF32, which reads only an operand's first 10 bits of fraction.
template <>
struct Mma<float> {
  using Layout = QuadLayout;
  static constexpr i32 depth = product_depth / 2;
  static constexpr bool exists = instruction_set >= 80;

  static MASKL_INLINE void multiply_add(float* d, const u32* a, u32 b0, u32 b1) { MASKL_MMA("m16n8k8", "tf32"); }
};

#undef MASKL_MMA
#undef MASKL_D

/// Whether one instruction multiplies such elements, as ldmatrix loads them, and loses nothing.
template <class Element>
constexpr bool has_tensor_cores = HalfFloat<Element>&& Mma<Element>::exists;

template <class Element>
requires GivesQuads<Mma<Element>> && Mma<Element>::exists MASKL_INLINE void multiply_add(float* d, const u32* a, u32 b0,
                                                                                         u32 b1) {
  Mma<Element>::multiply_add(d, a, b0, b1);
}

}  // namespace maskl::device
