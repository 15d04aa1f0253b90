// A warpgroup's asynchronous matrix product: 64 rows by a multiple of 32 columns, 16 deep.
#pragma once

#include "ptx/shared_memory.cuh"

namespace maskl::device {

constexpr i32 warpgroup_warps = 4;
constexpr i32 warpgroup_rows = 64;
/// A thread's, in one instruction. Wider results take two.
constexpr i32 most_accumulators = 64;

MASKL_INLINE constexpr i32 steps_for(i32 depth) { return round_up(depth, product_depth) / product_depth; }
/// The accumulators that a thread needs for a result this wide.
MASKL_INLINE constexpr i32 accumulators_for(i32 columns) { return round_up(columns, 32) / 2; }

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

// clang-format off
#define MASKL_D8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                    "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define MASKL_D16 MASKL_D8(0), MASKL_D8(8)
#define MASKL_D32 MASKL_D16, MASKL_D8(16), MASKL_D8(24)
#define MASKL_D48 MASKL_D32, MASKL_D8(32), MASKL_D8(40)
#define MASKL_D64 MASKL_D48, MASKL_D8(48), MASKL_D8(56)
#define MASKL_FIRST_16 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define MASKL_FIRST_32 MASKL_FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define MASKL_FIRST_48 MASKL_FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define MASKL_FIRST_64 MASKL_FIRST_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define MASKL_WGMMA_OF(type, shape, adds, operands, ...)                                                        \
  asm volatile("{ .reg .pred adds; setp.ne.u32 adds, " adds ", 0;\n"                                            \
               "wgmma.mma_async.sync.aligned." shape ".f32." type "." type " " operands "; }" : __VA_ARGS__)
#define MASKL_WGMMA(...)                                                                                        \
  if constexpr (is_same<Element, BF16>) { MASKL_WGMMA_OF("bf16", __VA_ARGS__); }                                \
  else { MASKL_WGMMA_OF("f16", __VA_ARGS__); }

/// Sets d to the product, or adds it if `adds`, with both operands in shared memory.
template <class Element, Product product, i32 count>
MASKL_INLINE void multiply(float* d, u64 a, u64 b, bool adds) {
#define MASKL_INPUTS "l"(a), "l"(b), "r"(u32{adds}), "n"(i32{product == Product::at_b}), \
                     "n"(i32{product != Product::a_bt})
  if constexpr (count == 64) {
    MASKL_WGMMA("m64n128k16", "%66", MASKL_FIRST_64 "}, %64, %65, adds, 1, 1, %67, %68", MASKL_D64 : MASKL_INPUTS)
  } else if constexpr (count == 48) {
    MASKL_WGMMA("m64n96k16", "%50", MASKL_FIRST_48 "}, %48, %49, adds, 1, 1, %51, %52", MASKL_D48 : MASKL_INPUTS)
  } else if constexpr (count == 32) {
    MASKL_WGMMA("m64n64k16", "%34", MASKL_FIRST_32 "}, %32, %33, adds, 1, 1, %35, %36", MASKL_D32 : MASKL_INPUTS)
  } else {
    static_assert(count == 16);
    MASKL_WGMMA("m64n32k16", "%18", MASKL_FIRST_16 "}, %16, %17, adds, 1, 1, %19, %20", MASKL_D16 : MASKL_INPUTS)
  }
#undef MASKL_INPUTS
}

/// The same with `a` in four registers.
template <class Element, Product product, i32 count>
MASKL_INLINE void multiply_held(float* d, const u32* a, u64 b, bool adds) {
  static_assert(product != Product::at_b);
#define MASKL_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(u32{adds}), "n"(i32{product == Product::a_b})
  if constexpr (count == 64) {
    MASKL_WGMMA("m64n128k16", "%69", MASKL_FIRST_64 "}, {%64, %65, %66, %67}, %68, adds, 1, 1, %70",
                MASKL_D64 : MASKL_INPUTS)
  } else if constexpr (count == 48) {
    MASKL_WGMMA("m64n96k16", "%53", MASKL_FIRST_48 "}, {%48, %49, %50, %51}, %52, adds, 1, 1, %54",
                MASKL_D48 : MASKL_INPUTS)
  } else if constexpr (count == 32) {
    MASKL_WGMMA("m64n64k16", "%37", MASKL_FIRST_32 "}, {%32, %33, %34, %35}, %36, adds, 1, 1, %38",
                MASKL_D32 : MASKL_INPUTS)
  } else {
    static_assert(count == 16);
    MASKL_WGMMA("m64n32k16", "%21", MASKL_FIRST_16 "}, {%16, %17, %18, %19}, %20, adds, 1, 1, %22",
                MASKL_D16 : MASKL_INPUTS)
  }
#undef MASKL_INPUTS
}
// clang-format on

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
