// Lanes, warps and blocks, and what they do together.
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

/// Another lane's value, of any plain type.
template <class Value>
MASKL_INLINE Value from_lane(Value value, i32 lane) {
  u32 words[(sizeof(Value) + 3) / 4] = {};
  memcpy(words, &value, sizeof(value));
#pragma unroll
  for (u32& word : words) word = __shfl_sync(all_lanes, word, lane);
  memcpy(&value, words, sizeof(value));
  return value;
}

MASKL_INLINE i32 warp_max(i32 value) {
#pragma unroll
  for (i32 step = 1; step < warp_size; step *= 2) value = max(value, __shfl_xor_sync(all_lanes, value, step));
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

/// The same for the earlier threads' values.
MASKL_INLINE i32 sum_before_thread(i32 mine, i32& carried) {
  const i32 through_mine = warp_prefix_sum(mine);
  return sum_before_warp(__shfl_sync(all_lanes, through_mine, warp_size - 1), carried) + through_mine - mine;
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

/// Whether the kernel is to end at once. It then waits as it would have, for the sake of those that follow it.
MASKL_INLINE bool stops_at(const Gate& gate) {
  if (gate.is_sorted == nullptr || (__ldg(gate.is_sorted) != 0) == gate.opens_if_sorted) return false;
  let_next_kernel_start();
  wait_for_previous_kernel();
  return true;
}

}  // namespace maskl::device
