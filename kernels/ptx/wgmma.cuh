// A warpgroup's asynchronous matrix product: 64 rows by a multiple of 16 columns, 32 bytes deep.
#pragma once

#include "ptx/fragments.cuh"
#include "ptx/shared_memory.cuh"

namespace maskl::device {

constexpr i32 warpgroup_warps = 4;
constexpr i32 warpgroup_rows = 64;
/// A thread's, in one instruction. Wider results take two.
constexpr i32 most_accumulators = 64;

MASKL_INLINE constexpr i32 steps_for(i32 depth) { return round_up(depth, product_depth) / product_depth; }
/// The accumulators that a thread needs for a result this wide.
MASKL_INLINE constexpr i32 accumulators_for(i32 columns) { return round_up(columns, 16) / 2; }

/// Describes a swizzled tile of `rows` rows in shared memory.
template <i32 rows>
struct SharedMatrix {
  u32 low;

  MASKL_INLINE explicit SharedMatrix(u32 address) : low(address / 16 + ((rows * slab_row_bytes / 16) << 16)) {}

  /// For a product that runs along the rows, as Q K^T does.
  MASKL_INLINE u64 columns(i32 step) const { return at(step / 4 * rows * slab_row_bytes + step % 4 * 32); }
  /// For a product that runs down the rows, as P V does.
  MASKL_INLINE u64 row_band(i32 step, i32 first_slab = 0) const {
    return at((first_slab * rows + step * product_depth) * slab_row_bytes);
  }

 private:
  MASKL_INLINE u64 at(i32 offset) const {
    constexpr u32 swizzle_128 = 1U << 30;
    constexpr u32 eight_rows = 8 * slab_row_bytes / 16;
    u64 descriptor;
    asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(low + offset / 16), "n"(swizzle_128 | eight_rows));
    return descriptor;
  }
};

MASKL_INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MASKL_INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <i32 still_running>
MASKL_INLINE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(still_running) : "memory");
}

/// Which operands are transposed. Both are stored row by row.
enum class Product { a_bt, a_b, at_b };

/// Both functions set the `count` accumulators of d to the product, or add it if `adds`. b is in shared memory, and a
/// there or in four registers.
template <class Element>
struct Wgmma;

// An instruction names each of its registers, and its type must be a literal, so macros spell them out.
// clang-format off
#define MASKL_EIGHT(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                       "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define MASKL_D8 MASKL_EIGHT(0)
#define MASKL_NAMES8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define MASKL_D16 MASKL_D8, MASKL_EIGHT(8)
#define MASKL_NAMES16 MASKL_NAMES8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define MASKL_D24 MASKL_D16, MASKL_EIGHT(16)
#define MASKL_NAMES24 MASKL_NAMES16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define MASKL_D32 MASKL_D24, MASKL_EIGHT(24)
#define MASKL_NAMES32 MASKL_NAMES24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define MASKL_D40 MASKL_D32, MASKL_EIGHT(32)
#define MASKL_NAMES40 MASKL_NAMES32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define MASKL_D48 MASKL_D40, MASKL_EIGHT(40)
#define MASKL_NAMES48 MASKL_NAMES40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define MASKL_D56 MASKL_D48, MASKL_EIGHT(48)
#define MASKL_NAMES56 MASKL_NAMES48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define MASKL_D64 MASKL_D56, MASKL_EIGHT(56)
#define MASKL_NAMES64 MASKL_NAMES56 ", %56, %57, %58, %59, %60, %61, %62, %63"
// The accumulators, the columns, and the numbers of the operands that follow the accumulators.
#define MASKL_EACH_WIDTH(ISSUE, type) \
  ISSUE(type, 8, 16, 8, 9, 10, 11, 12, 13, 14) \
  ISSUE(type, 16, 32, 16, 17, 18, 19, 20, 21, 22) \
  ISSUE(type, 24, 48, 24, 25, 26, 27, 28, 29, 30) \
  ISSUE(type, 32, 64, 32, 33, 34, 35, 36, 37, 38) \
  ISSUE(type, 40, 80, 40, 41, 42, 43, 44, 45, 46) \
  ISSUE(type, 48, 96, 48, 49, 50, 51, 52, 53, 54) \
  ISSUE(type, 56, 112, 56, 57, 58, 59, 60, 61, 62) \
  ISSUE(type, 64, 128, 64, 65, 66, 67, 68, 69, 70)
#define MASKL_ISSUE(type, held, columns, adds, operands, ...)                                                    \
  if constexpr (count == held) {                                                                                 \
    asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %" #adds ", 0;\n"                                         \
                 "wgmma.mma_async.sync.aligned.m64n" #columns type " {" MASKL_NAMES##held "}, " \
                 operands "; }" : MASKL_D##held : __VA_ARGS__);                                                  \
  }
#define MASKL_FROM_SHARED(type, held, columns, n0, n1, n2, n3, n4, n5, n6)                                       \
  MASKL_ISSUE(type, held, columns, n2, "%" #n0 ", %" #n1 ", adds, 1, 1, %" #n3 ", %" #n4, "l"(a), "l"(b),        \
              "r"(u32{adds}), "n"(i32{product == Product::at_b}), "n"(i32{product != Product::a_bt}))
#define MASKL_FROM_REGISTERS(type, held, columns, n0, n1, n2, n3, n4, n5, n6)                                    \
  MASKL_ISSUE(type, held, columns, n5, "{%" #n0 ", %" #n1 ", %" #n2 ", %" #n3 "}, %" #n4 ", adds, 1, 1, %" #n6,  \
              "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(u32{adds}), "n"(i32{product == Product::a_b}))
#define MASKL_WGMMA_FOR(Element, type)                                                                           \
  template <>                                                                                                    \
  struct Wgmma<Element> {                                                                                        \
    using Layout = QuadLayout;                                                                                   \
    static constexpr i32 depth = product_depth;                                                                  \
    template <Product product, i32 count>                                                                        \
    static MASKL_INLINE void from_shared(float* d, u64 a, u64 b, bool adds) {                                    \
      MASKL_EACH_WIDTH(MASKL_FROM_SHARED, type)                                                                  \
    }                                                                                                            \
    template <Product product, i32 count>                                                                        \
    static MASKL_INLINE void from_registers(float* d, const u32* a, u64 b, bool adds) {                          \
      MASKL_EACH_WIDTH(MASKL_FROM_REGISTERS, type)                                                               \
    }                                                                                                            \
  }
MASKL_WGMMA_FOR(BF16, "k16.f32.bf16.bf16");
MASKL_WGMMA_FOR(F16, "k16.f32.f16.f16");

#define MASKL_BYTES_FROM_SHARED(type, held, columns, n0, n1, n2, n3, n4, n5, n6)                                 \
  MASKL_ISSUE(type, held, columns, n2, "%" #n0 ", %" #n1 ", adds, 1, 1", "l"(a), "l"(b), "r"(u32{adds}))
#define MASKL_BYTES_FROM_REGISTERS(type, held, columns, n0, n1, n2, n3, n4, n5, n6)                              \
  MASKL_ISSUE(type, held, columns, n5, "{%" #n0 ", %" #n1 ", %" #n2 ", %" #n3 "}, %" #n4 ", adds, 1, 1",         \
              "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(u32{adds}))
// clang-format on

/// It cannot transpose, and keeps only about 14 bits of its sums.
template <>
struct Wgmma<E4M3> {
  using Layout = QuadLayout;
  static constexpr i32 depth = 2 * product_depth;
  template <Product product, i32 count>
  static MASKL_INLINE void from_shared(float* d, u64 a, u64 b, bool adds) {
    static_assert(product == Product::a_bt);
    MASKL_EACH_WIDTH(MASKL_BYTES_FROM_SHARED, "k32.f32.e4m3.e4m3")
  }
  template <Product product, i32 count>
  static MASKL_INLINE void from_registers(float* d, const u32* a, u64 b, bool adds) {
    static_assert(product == Product::a_bt);
    MASKL_EACH_WIDTH(MASKL_BYTES_FROM_REGISTERS, "k32.f32.e4m3.e4m3")
  }
};

template <class Element, i32 count>
concept OneWgmma = GivesQuads<Wgmma<Element>> && count >
0 && count <= most_accumulators&& count % 8 == 0;

template <class Element, Product product, i32 count>
requires OneWgmma<Element, count> MASKL_INLINE void multiply(float* d, u64 a, u64 b, bool adds) {
  Wgmma<Element>::template from_shared<product, count>(d, a, b, adds);
}

template <class Element, Product product, i32 count>
requires OneWgmma<Element, count> MASKL_INLINE void multiply_held(float* d, const u32* a, u64 b, bool adds) {
  static_assert(product != Product::at_b);
  Wgmma<Element>::template from_registers<product, count>(d, a, b, adds);
}

/// d = a b, or d += a b if `adds`, over steps [begin, end) of the rows of b. Step k takes registers 4 * k to 4 * k + 3
/// of `a`.
template <class Element, i32 count, i32 rows>
MASKL_INLINE void multiply_down(float (&d)[count], const u32 (&a)[rows / 4], SharedMatrix<rows> b, bool adds,
                                i32 begin = 0, i32 end = rows / product_depth) {
  constexpr i32 most = most_accumulators;
#pragma unroll
  for (i32 step = begin; step < end; ++step) {
    multiply_held<Element, Product::a_b, least(count, most)>(d, &a[4 * step], b.row_band(step), adds || step > 0);
    if constexpr (count > most) {
      multiply_held<Element, Product::a_b, count - most>(d + most, &a[4 * step], b.row_band(step, slabs_for(2 * most)),
                                                         adds || step > 0);
    }
  }
}

}  // namespace maskl::device
