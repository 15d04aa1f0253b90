// The language's operators, as grammar/arithmetic.md defines them. The emitter uses C++'s own where ranges prove that
// they agree.
#pragma once

#include "ptx/common.cuh"

namespace maskl::device {

constexpr i64 greatest_int = 0x7fffffffffffffffLL;
constexpr i64 least_int = -greatest_int - 1;

MASKL_INLINE i64 wrapping_add(i64 x, i64 y) { return static_cast<i64>(static_cast<u64>(x) + static_cast<u64>(y)); }
MASKL_INLINE i64 wrapping_sub(i64 x, i64 y) { return static_cast<i64>(static_cast<u64>(x) - static_cast<u64>(y)); }
MASKL_INLINE i64 wrapping_mul(i64 x, i64 y) { return static_cast<i64>(static_cast<u64>(x) * static_cast<u64>(y)); }
MASKL_INLINE i64 wrapping_neg(i64 x) { return wrapping_sub(0, x); }
MASKL_INLINE i64 wrapping_abs(i64 x) { return x < 0 ? wrapping_neg(x) : x; }

template <class Int>
MASKL_INLINE Int floor_div(Int x, Int y) {
  if (y == 0) return 0;
  if (y == -1) return static_cast<Int>(wrapping_neg(x));
  const Int quotient = x / y;
  return quotient - (quotient * y != x && (x ^ y) < 0 ? 1 : 0);
}

template <class Int>
MASKL_INLINE Int floor_mod(Int x, Int y) {
  if (y == 0 || y == -1) return 0;
  const Int remainder = x % y;
  return remainder + (remainder != 0 && (remainder ^ y) < 0 ? y : 0);
}

MASKL_INLINE i64 shift_left(i64 x, i64 count) {
  return static_cast<u64>(count) > 63 ? 0 : static_cast<i64>(static_cast<u64>(x) << count);
}

template <class Int>
MASKL_INLINE Int shift_right(Int x, Int count) {
  constexpr Int most = 8 * sizeof(Int) - 1;
  return x >> (count < 0 || count > most ? most : count);
}

template <class Number>
MASKL_INLINE Number sign(Number x) {
  return x > 0 ? Number{1} : (x < 0 ? Number{-1} : x);
}

MASKL_INLINE i32 ilog2(i64 x) { return x <= 0 ? -1 : 63 - __clzll(x); }

MASKL_INLINE i64 mix(i64 state, i64 x) {
  u64 z = static_cast<u64>(state ^ x) + 0x9E3779B97F4A7C15ULL;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL;
  return static_cast<i64>((z ^ (z >> 31)) >> 1);
}

/// The conversion saturates by itself, but takes NaN to the least int.
MASKL_INLINE i64 to_int(float x) { return x != x ? 0 : __float2ll_rz(x); }
MASKL_INLINE i64 to_int(double x) { return x != x ? 0 : __double2ll_rz(x); }

MASKL_INLINE float nan_min(float x, float y) {
  float result = x != x || y != y ? x + y : fminf(x, y);
  if constexpr (instruction_set >= 80) asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(x), "f"(y));
  return result;
}

MASKL_INLINE float nan_max(float x, float y) {
  float result = x != x || y != y ? x + y : fmaxf(x, y);
  if constexpr (instruction_set >= 80) asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(x), "f"(y));
  return result;
}

MASKL_INLINE double nan_min(double x, double y) { return x != x || y != y ? x + y : fmin(x, y); }
MASKL_INLINE double nan_max(double x, double y) { return x != x || y != y ? x + y : fmax(x, y); }

MASKL_INLINE float nearest_bf16(float x) {
  const u32 bits = __float_as_uint(x);
  return x != x ? x : __uint_as_float((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

MASKL_INLINE float nearest_f16(float x) {
  unsigned short half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
  return x;
}

// `in_double` is for doubles, whose functions are long and so not inlined. `exact` is for floats that decide something:
// they are computed in double and rounded once.
#define MASKL_IN_DOUBLE(name, result)                                                 \
  namespace in_double {                                                               \
  __device__ __noinline__ inline double name(double x) { return result; }             \
  }                                                                                   \
  namespace exact {                                                                   \
  MASKL_INLINE float name(float x) { return static_cast<float>(in_double::name(x)); } \
  }
MASKL_IN_DOUBLE(exp, ::exp(x))
MASKL_IN_DOUBLE(exp2, ::exp2(x))
MASKL_IN_DOUBLE(expm1, ::expm1(x))
MASKL_IN_DOUBLE(log, ::log(x))
MASKL_IN_DOUBLE(log2, ::log2(x))
MASKL_IN_DOUBLE(log1p, ::log1p(x))
MASKL_IN_DOUBLE(rsqrt, 1 / ::sqrt(x))
MASKL_IN_DOUBLE(tanh, ::tanh(x))
MASKL_IN_DOUBLE(sigmoid, 1 / (1 + ::exp(-x)))
MASKL_IN_DOUBLE(erf, ::erf(x))
MASKL_IN_DOUBLE(sin, ::sin(x))
MASKL_IN_DOUBLE(cos, ::cos(x))
MASKL_IN_DOUBLE(tan, ::tan(x))
MASKL_IN_DOUBLE(atan, ::atan(x))
#undef MASKL_IN_DOUBLE

namespace in_double {
__device__ __noinline__ inline double pow(double x, double y) { return ::pow(x, y); }
MASKL_INLINE double sqrt(double x) { return __dsqrt_rn(x); }
}  // namespace in_double

namespace exact {
MASKL_INLINE float pow(float x, float y) { return static_cast<float>(in_double::pow(x, y)); }
MASKL_INLINE float sqrt(float x) { return __fsqrt_rn(x); }
}  // namespace exact

/// For floats that only flow into a score.
namespace fast {

MASKL_INLINE float exp2(float x) { return fast_exp2(x); }
MASKL_INLINE float exp(float x) { return fast_exp2(x * log2_e); }
MASKL_INLINE float expm1(float x) { return expm1f(x); }
MASKL_INLINE float log2(float x) { return __log2f(x); }
MASKL_INLINE float log(float x) { return __logf(x); }
MASKL_INLINE float log1p(float x) { return log1pf(x); }
MASKL_INLINE float rsqrt(float x) { return rsqrtf(x); }
MASKL_INLINE float sigmoid(float x) { return fast_reciprocal(1 + exp(-x)); }
MASKL_INLINE float erf(float x) { return erff(x); }
MASKL_INLINE float atan(float x) { return atanf(x); }
__device__ __noinline__ inline float pow(float x, float y) { return powf(x, y); }

MASKL_INLINE float sqrt(float x) {
  float root;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(root) : "f"(x));
  return root;
}

/// Near zero, where the exponential's error would swamp the result, a series takes over.
MASKL_INLINE float tanh(float x) {
  const float square = x * x;
  const float series = fmaf(x * square, fmaf(square, 2.0F / 15, -1.0F / 3), x);
  return square < 0.0225F ? series : fmaf(fast_reciprocal(fast_exp2(2 * log2_e * x) + 1), -2, 1);
}

/// One instruction, good to 2^-11: enough beside bf16's own rounding, but not beside fp16's.
MASKL_INLINE float coarse_tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// The special-function unit is accurate only within one turn of zero.
MASKL_INLINE float within_a_turn(float x) {
  const float turns = rintf(x * 0.15915494F);
  return fmaf(turns, 1.7484555e-7F, fmaf(turns, -6.2831855F, x));
}
MASKL_INLINE float sin(float x) { return __sinf(within_a_turn(x)); }
MASKL_INLINE float cos(float x) { return __cosf(within_a_turn(x)); }
__device__ __noinline__ inline float tan(float x) { return tanf(x); }

}  // namespace fast

}  // namespace maskl::device
