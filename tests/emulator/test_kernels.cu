// Kernels for emulator_test.cpp. Each takes 1,024 words and a flag, with which most of them make one mistake.
#include "ptx/async.cuh"
#include "ptx/wgmma.cuh"

using namespace maskl::device;

#define KERNEL(name) extern "C" __global__ void __launch_bounds__(128) name(u32* data, bool errs)

KERNEL(overruns) { data[896 + threadIdx.x + errs] = 0; }

KERNEL(misaligns) { *reinterpret_cast<uint4*>(data + (errs ? 2 : 4)) = uint4{}; }

KERNEL(overruns_shared) {
  __shared__ volatile u32 words[128];
  words[threadIdx.x + errs] = 0;
}

KERNEL(reads_too_early) {
  __shared__ u32 words[128];
  words[threadIdx.x] = data[threadIdx.x];
  if (!errs) __syncthreads();
  data[threadIdx.x] = words[threadIdx.x ^ 32];
}

KERNEL(forgets_a_copy) {
  __shared__ u32 words[128];
  asm volatile(
      "cp.async.ca.shared.global [%0], [%1], 4; cp.async.commit_group;" ::"r"(shared_address(&words[threadIdx.x])),
      "l"(data)
      : "memory");
  if (!errs) asm volatile("cp.async.wait_group 0;" ::: "memory");
  data[128 + threadIdx.x] = words[threadIdx.x];
}

KERNEL(miscounts_bytes) {
  __shared__ alignas(16) u32 words[16];
  __shared__ Barrier landed;
  if (threadIdx.x != 0) return;
  landed.init(1);
  landed.arrive_expecting(errs ? 128 : 64);
  load_bytes(shared_address(words), data, 64, landed);
  landed.wait(0);
  data[0] = words[1];
}

KERNEL(skips_a_phase) {
  __shared__ Barrier done;
  if (threadIdx.x != 0) return;
  done.init(1);
  done.arrive();
  if (!errs) done.wait(0);
  done.arrive();
}

KERNEL(changes_a_source) {
  __shared__ alignas(16) u32 words[16];
  __shared__ Barrier landed;
  if (threadIdx.x != 0) return;
  landed.init(1);
  landed.arrive_expecting(64);
  load_bytes(shared_address(words), data, 64, landed);
  data[errs ? 15 : 16] += 1;
  landed.wait(0);
}

/// Multiplies a tile by itself, then overwrites it.
__device__ void square(u32* data, bool fences, bool waits) {
  __shared__ alignas(1024) u32 tile[64 * 32];
  for (u32 i = threadIdx.x; i < 64 * 32; i += 128) tile[i] = 0;
  if (fences) fence_for_async_units();
  __syncthreads();
  float sums[32] = {};
  const SharedMatrix<64> matrix(shared_address(tile));
  begin_products();
  multiply<BF16, Product::a_bt, 32>(sums, matrix.columns(0), matrix.columns(0), false);
  commit_products();
  if (waits) wait_for_products<0>();
  __syncthreads();
  tile[threadIdx.x] = 1;
  wait_for_products<0>();
  data[threadIdx.x] = sums[0];
}

KERNEL(skips_a_fence) { square(data, !errs, true); }
KERNEL(overwrites_an_operand) { square(data, true, !errs); }

KERNEL(overlaps_blindly) {
  if (!errs) wait_for_previous_kernel();
  if (data[threadIdx.x] == 1) __trap();
}

KERNEL(unknown) { asm volatile("pmevent 1;"); }

__device__ __noinline__ u32 collatz_steps(u32 n) {
  u32 steps = 0;
  for (; n != 1; ++steps) n = n % 2 == 0 ? n / 2 : 3 * n + 1;
  return steps;
}

/// Lanes part ways in a call, and meet again for a sum.
KERNEL(diverges) {
  data[threadIdx.x] = warp_sum(static_cast<i32>(threadIdx.x % 3 == 0 ? 0 : collatz_steps(threadIdx.x)));
}

/// Large arguments take the math library through calls, local memory and carries.
KERNEL(sines) { data[threadIdx.x] = __float_as_uint(static_cast<float>(sin(ldexp(1.0, threadIdx.x)))); }
