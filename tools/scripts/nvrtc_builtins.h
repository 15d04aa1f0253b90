// What NVRTC declares unasked, so that clang-tidy can read kernels/ without a CUDA toolkit. Clang's own headers have
// most of it; a kernel that uses another built-in needs its declaration here.
#pragma once
#pragma clang system_header

#define __CUDACC__
#define CUDA_VERSION 12000
#define INT_MAX __INT_MAX__
#define INT_MIN (-INT_MAX - 1)
#define HUGE_VAL __builtin_huge_val()
#define HUGE_VALF __builtin_huge_valf()
#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))

template <class T>
struct vector2 {
  T x, y;
};
template <class T>
struct vector4 {
  T x, y, z, w;
};
using float2 = vector2<float>;
using int2 = vector2<int>;
using uint2 = vector2<unsigned>;
using float4 = vector4<float>;
using int4 = vector4<int>;
using uint4 = vector4<unsigned>;
using size_t = decltype(sizeof 0);

// clang-format off
#include <__clang_cuda_builtin_vars.h>
#include <__clang_cuda_libdevice_declares.h>
#include <__clang_cuda_device_functions.h>
#include <__clang_cuda_math.h>

template <class T> __device__ T min(T, T);
template <class T> __device__ T max(T, T);
template <class T> __device__ T __ldg(const T*);
template <class T> __device__ T __ldcg(const T*);
template <class T, class U> __device__ T atomicAdd(T*, U);
template <class T, class U> __device__ T atomicAnd(T*, U);
template <class T, class U, class V> __device__ T atomicCAS(T*, U, V);
template <class T, class U> __device__ T atomicExch(T*, U);
template <class T, class U> __device__ T atomicInc(T*, U);
template <class T, class U> __device__ T atomicMax(T*, U);
template <class T, class U> __device__ T atomicMin(T*, U);
template <class T, class U> __device__ T atomicOr(T*, U);
template <class T> __device__ T __shfl_sync(unsigned, T, int, int = 32);
template <class T> __device__ T __shfl_down_sync(unsigned, T, unsigned, int = 32);
template <class T> __device__ T __shfl_up_sync(unsigned, T, unsigned, int = 32);
template <class T> __device__ T __shfl_xor_sync(unsigned, T, int, int = 32);
template <class T> __device__ unsigned __match_any_sync(unsigned, T);
template <class T> __device__ T __reduce_add_sync(unsigned, T);
template <class T> __device__ T __reduce_or_sync(unsigned, T);
// clang-format on
__device__ int __all_sync(unsigned, int);
__device__ int __any_sync(unsigned, int);
__device__ unsigned __ballot_sync(unsigned, int);
__device__ void __syncwarp(unsigned = ~0U);
__device__ unsigned __funnelshift_lc(unsigned, unsigned, unsigned);
__device__ size_t __cvta_generic_to_shared(const void*);
