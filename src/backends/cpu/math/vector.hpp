// A vector of MASKL_VECTOR_FLOATS floats, and functions of it. Each instruction set compiles its own private copy.
#pragma once

#if defined(__AVX512F__) || defined(__F16C__)
#include <immintrin.h>
#endif

#include <cstdint>
#include <utility>

#ifndef MASKL_VECTOR_FLOATS
#define MASKL_VECTOR_FLOATS 4
#endif

namespace maskl::cpu {
namespace {

inline constexpr int width = MASKL_VECTOR_FLOATS;
using Floats = float __attribute__((vector_size(width * sizeof(float))));
using Ints = std::int32_t __attribute__((vector_size(width * sizeof(float))));
using Bits = std::uint32_t __attribute__((vector_size(width * sizeof(float))));

inline constexpr float infinity = __builtin_inff();
inline constexpr float log2_of_e = 1.44269504F;

inline Floats load(const float* address) {
  Floats value;
  __builtin_memcpy(&value, address, sizeof value);
  return value;
}

inline void store(float* address, Floats value) { __builtin_memcpy(address, &value, sizeof value); }

inline Floats splat(float value) { return value - Floats{}; }

/// y if either is NaN.
inline Floats greater_of(Floats x, Floats y) {
#ifdef __AVX512F__
  return _mm512_maskz_max_ps(0xffff, x, y);
#else
  return x > y ? x : y;
#endif
}

/// Lanes of x and y by turns, from lane `first` of each.
template <int first, int... lane>
inline Floats interleaved(Floats x, Floats y, std::integer_sequence<int, lane...> /*lanes*/) {
  return __builtin_shufflevector(x, y, (first + lane / 2 + lane % 2 * width)...);
}

/// Each round moves one bit of a value's vector number into its lane number, and one bit back.
inline void transpose(Floats (&square)[width]) {
  constexpr auto lanes = std::make_integer_sequence<int, width>{};
#pragma GCC unroll 4
  for (int done = 1; done < width; done *= 2) {
    Floats next[width];
#pragma GCC unroll 8
    for (int i = 0; i < width / 2; ++i) {
      next[2 * i] = interleaved<0>(square[i], square[i + width / 2], lanes);
      next[2 * i + 1] = interleaved<width / 2>(square[i], square[i + width / 2], lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < width; ++i) square[i] = next[i];
  }
}

using Quad = float __attribute__((vector_size(4 * sizeof(float))));

/// Combines halves of a vector until four lanes are left.
template <class Vector, class Combine>
inline Quad folded(Vector x, Combine combine) {
  if constexpr (sizeof x == 4 * sizeof(Quad)) {
    return folded(combine(__builtin_shufflevector(x, x, 0, 1, 2, 3, 4, 5, 6, 7),
                          __builtin_shufflevector(x, x, 8, 9, 10, 11, 12, 13, 14, 15)),
                  combine);
  } else if constexpr (sizeof x == 2 * sizeof(Quad)) {
    return combine(__builtin_shufflevector(x, x, 0, 1, 2, 3), __builtin_shufflevector(x, x, 4, 5, 6, 7));
  } else {
    return x;
  }
}

inline Quad folded_sum(Floats value) {
  return folded(value, [](auto x, auto y) { return x + y; });
}

inline float sum_of(Floats value) {
  const Quad x = folded_sum(value);
  return (x[0] + x[2]) + (x[1] + x[3]);
}

/// The sum_of() each.
inline Quad sums_of(Floats first, Floats second, Floats third, Floats fourth) {
  const auto halved = [](Quad x, Quad y) {
    return __builtin_shufflevector(x, y, 0, 1, 4, 5) + __builtin_shufflevector(x, y, 2, 3, 6, 7);
  };
  const Quad x = halved(folded_sum(first), folded_sum(second));
  const Quad y = halved(folded_sum(third), folded_sum(fourth));
  return __builtin_shufflevector(x, y, 0, 2, 4, 6) + __builtin_shufflevector(x, y, 1, 3, 5, 7);
}

inline float greatest_of(Floats value) {
  const auto greater = [](auto x, auto y) { return x > y ? x : y; };
  const Quad x = folded(value, greater);
  return greater(greater(x[0], x[2]), greater(x[1], x[3]));
}

/// Adding this rounds a small float to an integer, and leaves that integer in the low bits of the sum.
inline constexpr float rounding_shift = 0x1.8p23F;

/// 2^n, given n + rounding_shift for n in -126..127.
inline Floats power_of_two(Floats shifted) {
  return __builtin_bit_cast(Floats, (__builtin_bit_cast(Bits, shifted) + 127U) << 23);
}

/// 2^x for x in -1/2..1/2, by a minimax fit that is exact at 0. The relative error is below 2e-7.
inline Floats exp2_near_zero(Floats x) {
  return ((((0.00132647271F * x + 0.00967151265F) * x + 0.0555073374F) * x + 0.240222421F) * x + 0.693146978F) * x +
         1.0F;
}

/// e^x for x <= 0 or NaN. Weights too small to count become 0, which also keeps slow subnormals out of the products.
inline Floats weight_of(Floats x) {
  constexpr float least = -100 / log2_of_e;
  const Floats shifted = x * log2_of_e + rounding_shift;
  const Floats whole = shifted - rounding_shift;
  const Floats rest = exp2_near_zero(x * log2_of_e - whole);
#ifdef __AVX512F__
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(least), _CMP_NLT_UQ), rest, whole);
#else
  return x < least ? Floats{} : rest * power_of_two(shifted);
#endif
}

/// 2^x for any x.
inline Floats exp2_of(Floats x) {
  x = x < -200.0F ? splat(-200) : (x > 200.0F ? splat(200) : x);
  // Two factors reach the subnormals and infinity, which one could not.
  const Floats first = x * 0.5F + rounding_shift;
  const Floats rest = x - (first - rounding_shift);
  const Floats second = rest + rounding_shift;
  return exp2_near_zero(rest - (second - rounding_shift)) * power_of_two(first) * power_of_two(second);
}

inline Floats tanh_of(Floats x) {
  const Floats size = x < 0.0F ? -x : x;
  const Floats decay = weight_of(-2.0F * size);
  const Floats far = (1.0F - decay) / (1.0F + decay);
  // That difference cancels near 0, where the series converges quickly.
  const Floats square = x * x;
  const Floats series =
      ((((-1382.0F / 155925 * square + 62.0F / 2835) * square - 17.0F / 315) * square + 2.0F / 15) * square -
       1.0F / 3) *
      square;
  return size < 0.4F ? x + x * series : (x < 0.0F ? -far : far);
}

}  // namespace
}  // namespace maskl::cpu
