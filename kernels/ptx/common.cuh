// What all device code uses.
#pragma once

#include "abi/launch.h"

#define MASKL_INLINE __device__ __forceinline__

namespace maskl::device {

using namespace abi;

#ifndef MASKL_INSTRUCTIONS
#define MASKL_INSTRUCTIONS (__CUDA_ARCH__ / 10)
#endif
/// The compute capability whose instructions may be used: the GPU's own, unless an older one's are being tried on it.
constexpr i32 instruction_set = MASKL_INSTRUCTIONS;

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
/// Tell the compiler that a value is the same in every lane, so that it and its branches cost fewer registers.
MASKL_INLINE i32 uniform(i32 value) { return __shfl_sync(all_lanes, value, 0); }
MASKL_INLINE u32 uniform(u32 value) { return __shfl_sync(all_lanes, value, 0); }
MASKL_INLINE bool uniform(bool value) { return __any_sync(all_lanes, value) != 0; }
MASKL_INLINE i32 warp_index() { return uniform(static_cast<i32>(threadIdx.x / warp_size)); }
MASKL_INLINE constexpr i32 least(i32 a, i32 b) { return a < b ? a : b; }
MASKL_INLINE i32 ceil_div(i32 count, i32 size) { return static_cast<i32>((static_cast<u32>(count) + size - 1) / size); }
/// Bits 0 to count - 1, for any count.
MASKL_INLINE u32 low_bits(i32 count) { return __funnelshift_lc(all_lanes, 0, max(count, 0)); }
MASKL_INLINE i32 highest_bit(u32 bits) { return 31 - __clz(static_cast<i32>(bits)); }

/// Keeps the compiler from moving arithmetic on these registers across this point.
template <i32 count>
MASKL_INLINE void pin(float (&registers)[count]) {
#pragma unroll
  for (i32 i = 0; i < count; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}
template <i32 count>
MASKL_INLINE void pin(u32 (&registers)[count]) {
#pragma unroll
  for (i32 i = 0; i < count; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

MASKL_INLINE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

MASKL_INLINE float fast_log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

MASKL_INLINE float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// To nearest even, for GPUs that cannot convert to bf16.
MASKL_INLINE u32 bf16_bits(float value) {
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/// Two floats, rounded to Element, as the halves of a register.
template <class Element>
MASKL_INLINE u32 pack(float low, float high) {
  u32 both;
  if constexpr (is_same<Element, BF16> && instruction_set >= 80) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  } else if constexpr (is_same<Element, BF16>) {
    both = bf16_bits(low) | bf16_bits(high) << 16;
  } else if constexpr (instruction_set >= 80) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  } else {
    asm("{ .reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(both)
        : "f"(low), "f"(high));
  }
  return both;
}

template <class Element>
MASKL_INLINE void store_two(Element* to, float2 values) {
  if constexpr (is_same<Element, float>) {
    *reinterpret_cast<float2*>(to) = values;
  } else {
    *reinterpret_cast<u32*>(to) = pack<Element>(values.x, values.y);
  }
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
  if constexpr (instruction_set >= 89) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<unsigned short>(bytes)));
  } else {
    // Moved down one bit, a magnitude is an f16 of 2^-8 times the value. Only a NaN's carries when 1 is added.
    constexpr u32 twice_256 = 0x5c005c00;
    const u32 spread = __byte_perm(bytes, 0, 0x1404);
    const u32 magnitudes = spread >> 1 & 0x3f803f80;
    const u32 small = (spread & 0x80008000) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(halves) : "r"(small), "r"(twice_256));
  }
  if constexpr (is_same<Element, F16>) return halves;
  const float2 values = unpack<F16>(halves);
  return __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), 0x7632);
}

MASKL_INLINE float to_float(float value) { return value; }
MASKL_INLINE float to_float(BF16 value) { return unpack<BF16>(value.bits).x; }
MASKL_INLINE float to_float(F16 value) { return unpack<F16>(value.bits).x; }
MASKL_INLINE float to_float(E4M3 value) { return unpack<F16>(widen<F16>(value.bits)).x; }

template <class Element>
MASKL_INLINE uint4 widen_eight(u32 low, u32 high) {
  return {widen<Element>(low), widen<Element>(low >> 16), widen<Element>(high), widen<Element>(high >> 16)};
}

MASKL_INLINE float value_for(const PerHead& values, i32 head) {
  return values.data != nullptr ? values.data[head * values.stride] : values.value;
}

template <class T>
MASKL_INLINE T* row_of(const Strided& tensor, i32 outer, i32 head, i32 row) {
  return static_cast<T*>(tensor.data) + outer * tensor.outer_stride + head * tensor.head_stride +
         row * tensor.row_stride;
}

/// Where a box starts in a tensor.
struct Corner {
  i32 column;
  i32 row;
  i32 head;
  i32 outer;
};

/// A packed tensor has one outer entry, whose rows are all the tokens.
MASKL_INLINE Corner corner_of(const Axis& axis, const Extent& extent, i32 b, i32 head, i32 row) {
  return {0, extent.start + row, head, axis.starts != nullptr ? 0 : b};
}

template <class T>
MASKL_INLINE T* row_of(const Strided& tensor, Corner at, i32 row) {
  return row_of<T>(tensor, at.outer, at.head, at.row + row) + at.column;
}

/// Values too wide for one block's registers are cut into parts, and blockIdx.y picks one.
template <class Config>
MASKL_INLINE i32 first_value_column() {
  return Config::value_part == Config::value_dim ? 0 : static_cast<i32>(blockIdx.y) * Config::value_part;
}
template <class Config>
MASKL_INLINE i32 used_value_columns() {
  return least(Config::value_part, Config::value_dim - first_value_column<Config>());
}

template <class Number>
MASKL_INLINE Number warp_sum(Number value) {
  if constexpr (is_same<Number, i32> && instruction_set >= 80) {
    asm volatile("redux.sync.add.s32 %0, %0, 0xffffffff;" : "+r"(value));
  } else {
#pragma unroll
    for (i32 step = 1; step < warp_size; step *= 2) value += __shfl_xor_sync(all_lanes, value, step);
  }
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
