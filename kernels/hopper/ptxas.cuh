// What keeps ptxas from slowing the products down. Each does nothing to results; tests/cuda reads ptxas's reports.
#pragma once

#include "ptx/warp.cuh"

namespace maskl::device::ptxas {

/// True, but not so that ptxas can tell. It moves no work out of a branch on this, so that work is not put off until
/// after the next wait, nor its packing until registers have run out.
MASKL_INLINE bool opaque_true() { return gridDim.z == 1; }

/// The same in every lane. ptxas would otherwise work it out from the kernel's arguments wherever it is used.
MASKL_INLINE float held(float value) { return __shfl_sync(all_lanes, value, 0); }

/// Zeroes a register that a running product may have read. ptxas would lift a plain zero above the wait for that
/// product, and then run all products one at a time. And with no use of the old value here, it would put off packing
/// that value in the other branches. `unknown` is any value that ptxas cannot foresee.
MASKL_INLINE void zero_after_wait(u32& operand, u32 unknown) {
  asm volatile("shl.b32 %0, %0, %1;" : "+r"(operand) : "r"(unknown | 32) : "memory");
}

/// ptxas hoists a wait for products to the top of its basic block, above the work that was meant to hide it.
/// `branching` must end the block, as waiting on a barrier does.
template <class Branching>
MASKL_INLINE void hold_next_wait_below(Branching branching) {
  branching();
}

/// A loop that is never entered, above which ptxas lifts nothing. `count` is the same in every lane, and never ~0.
MASKL_INLINE void end_basic_block(u32 count) {
  asm volatile(
      "{ .reg .pred p; AGAIN: setp.eq.u32 p, %0, 0xffffffff; @p nanosleep.u32 0; @p bra.uni AGAIN; }" ::"r"(count)
      : "memory");
}

/// For registers that a kernel's first products read before anything has set them, and whose results it drops. Before
/// 12.9, ptxas runs all products one at a time if it sees such a read.
template <class Register, i32 count>
MASKL_INLINE void set_for_first_products(Register (&registers)[count]) {
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9
#pragma unroll
  for (Register& each : registers) each = 0;
  pin(registers);
#endif
}

}  // namespace maskl::device::ptxas
