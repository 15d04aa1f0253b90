// What all device code uses.
#pragma once

#include "launch.h"

#define MASKL_INLINE __device__ __forceinline__

namespace maskl::device {

using namespace abi;

constexpr u32 all_lanes = 0xffffffffU;
constexpr float log2_e = 1.4426950408889634F;
constexpr float ln_2 = 0.6931471805599453F;

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

/// Narrow floats, as stored.
struct F16 {
  unsigned short bits;
};
struct BF16 {
  unsigned short bits;
};
struct E4M3 {
  unsigned char bits;
};

MASKL_INLINE float infinity() { return __int_as_float(0x7f800000); }
MASKL_INLINE i32 lane_index() { return static_cast<i32>(threadIdx.x % warp_size); }
/// Through a shuffle, which tells the compiler that it is the same in every lane.
MASKL_INLINE i32 warp_index() { return __shfl_sync(all_lanes, static_cast<i32>(threadIdx.x / warp_size), 0); }
MASKL_INLINE i32 ceil_div(i32 count, i32 size) { return static_cast<i32>((static_cast<u32>(count) + size - 1) / size); }
/// Bits 0 to count - 1, for any count.
MASKL_INLINE u32 low_bits(i32 count) { return __funnelshift_lc(all_lanes, 0, max(count, 0)); }
MASKL_INLINE i32 highest_bit(u32 bits) { return 31 - __clz(static_cast<i32>(bits)); }

MASKL_INLINE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

MASKL_INLINE float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// Two floats, rounded to Element, as the halves of a register.
template <class Element>
MASKL_INLINE u32 pack(float low, float high) {
  u32 both;
  if constexpr (is_same<Element, BF16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  }
  return both;
}

template <class Element>
MASKL_INLINE float2 unpack(u32 both) {
  if constexpr (is_same<Element, BF16>) return {__uint_as_float(both << 16), __uint_as_float(both & 0xffff0000U)};
  float2 values;
  asm("{ .reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
      : "=f"(values.x), "=f"(values.y)
      : "r"(both));
  return values;
}

/// The two e4m3 values in the low half of `bytes`, as the halves of a register. Both types hold them exactly.
template <class Element>
MASKL_INLINE u32 widen(u32 bytes) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<unsigned short>(bytes)));
  if constexpr (is_same<Element, F16>) return halves;
  const float2 values = unpack<F16>(halves);
  return __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), 0x7632);
}

MASKL_INLINE float value_for(const PerHead& values, i32 head) {
  return values.data != nullptr ? values.data[head * values.stride] : values.value;
}

template <class T>
MASKL_INLINE T* row_of(const Strided& tensor, i32 outer, i32 head, i32 row) {
  return static_cast<T*>(tensor.data) + outer * tensor.outer_stride + head * tensor.head_stride +
         row * tensor.row_stride;
}

MASKL_INLINE float warp_sum(float value) {
#pragma unroll
  for (i32 step = 1; step < warp_size; step *= 2) value += __shfl_xor_sync(all_lanes, value, step);
  return value;
}

/// The inclusive prefix sum over a warp's lanes.
MASKL_INLINE i32 warp_prefix_sum(i32 value) {
#pragma unroll
  for (i32 step = 1; step < warp_size; step *= 2) {
    const i32 below = __shfl_up_sync(all_lanes, value, step);
    if (lane_index() >= step) value += below;
  }
  return value;
}

constexpr i32 full_block_threads = warp_size * warp_size;

/// Across a block of full_block_threads: `carried` plus the earlier warps' totals. All the totals are added to
/// `carried`.
MASKL_INLINE i32 sum_before_warp(i32 warp_total, i32& carried) {
  __shared__ i32 warp_totals[warp_size];
  const i32 warp = warp_index();
  if (lane_index() == 0) warp_totals[warp] = warp_total;
  __syncthreads();
  const i32 sums = warp_prefix_sum(warp_totals[lane_index()]);
  __syncthreads();
  const i32 before = carried + __shfl_sync(all_lanes, sums, warp) - warp_total;
  carried += __shfl_sync(all_lanes, sums, warp_size - 1);
  return before;
}

/// From sm_90, a kernel that is launched to overlap the previous one can start once that one allows it, and must wait
/// before it touches what that one writes.
MASKL_INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

MASKL_INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// The sequence and head for which generated code is evaluated.
struct Context {
  i32 b;
  i32 h;
  Sequence sequence;
  i32 heads;
  i32 kv_heads;
};

MASKL_INLINE Context context_of(const Batch& batch, i32 b, i32 h, const Sequence& sequence) {
  return {b, h, sequence, batch.heads, batch.kv_heads};
}

/// The positions at a tile's ends, inclusive.
struct Interval {
  i32 first;
  i32 last;
};

/// What a mask's bounds say of a tile.
struct Proof {
  bool may_keep;
  bool must_keep;
};

}  // namespace maskl::device
