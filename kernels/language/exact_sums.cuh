// Sums of floats that do not depend on the order of their additions. An addend is cut into two digits of a fixed-point
// number as wide as f32's range.
//
// A full sum has a word of 64 bits for each digit, so 2^31 additions need no carry, and nobody waits for one. A compact
// sum has one word for the even digits and one for the odd, and each keeps the sum of the highest digit that has
// reached it. What it drops of an addend is under 2^-28 of the greatest, and the same in any order.
#pragma once

#include "abi/backward.h"
#include "ptx/common.cuh"

namespace maskl::device {

constexpr i32 full_digit_bits = 32, compact_digit_bits = 28;
/// The lowest digit counts in 2 to the minus this.
constexpr i32 fraction_bits = 150;
/// A compact word is its rank, which is half its digit's number, times 2 to this, plus a signed sum.
constexpr i32 rank_shift = 61;

MASKL_INLINE double power_of_two(i32 exponent) { return __longlong_as_double(i64{1023 + exponent} << 52); }

/// Of a finite float. Both have its sign.
template <i32 digit_bits>
struct Digits {
  u32 number;  ///< Of the low one.
  i64 low, high;

  MASKL_INLINE explicit Digits(float value) {
    const u32 bits = __float_as_uint(value);
    const u32 field = bits >> 23 & 0xff, exponent = max(field, 1U);
    const i64 magnitude = i64{(bits & 0x7fffff) | (field != 0 ? 0x800000 : 0)} << exponent % digit_bits;
    number = exponent / digit_bits;
    low = magnitude & ((i64{1} << digit_bits) - 1);
    high = magnitude >> digit_bits;
    if (value < 0) low = -low, high = -high;
  }
};

MASKL_INLINE u32 rank_of(u64 word) { return static_cast<u32>((word + (u64{1} << (rank_shift - 1))) >> rank_shift); }
MASKL_INLINE u64 word_of(u32 rank, i64 sum) { return (u64{rank} << rank_shift) + sum; }

/// The digit is added before the word's rank is known, and the word mended if that was another.
MASKL_INLINE void add_to_compact(u64* word, u32 rank, i32 digit) {
#pragma unroll 1
  while (digit != 0) {
    u64 seen = atomicAdd(word, word_of(0, digit));
    if (rank_of(seen) == rank) return;
    if (rank_of(seen) > rank) {
      // Taking it back is an addition like any other, of that rank.
      rank = rank_of(seen);
      digit = -digit;
      continue;
    }
#pragma unroll 1
    for (u64 expected = seen + digit; rank_of(expected) < rank; expected = seen) {
      seen = atomicCAS(word, expected, word_of(rank, digit));
      if (seen == expected) return;
    }
  }
}

/// Only a kernel that is compiled for the deterministic mode carries the code for exact sums.
template <class Config, class Arguments>
MASKL_INLINE ExactSums parameter_sums_of(const Arguments& args) {
  return Config::is_exact ? args.parameter_sums : ExactSums{};
}

/// Adds exactly if there are words. An infinity or a NaN goes to the float, where order does not matter either.
MASKL_INLINE void add_to(ExactSums sums, float* sum, float amount) {
  if (sums.words == nullptr || !(fabsf(amount) < infinity())) {
    atomicAdd(sum, amount);
    return;
  }
  u64* const first = sums.words + (sum - sums.floats);
  if (sums.is_compact) {
    const Digits<compact_digit_bits> digits(amount);
#pragma unroll 1
    for (u32 number = digits.number; number < digits.number + 2; ++number) {
      const i64 digit = number == digits.number ? digits.low : digits.high;
      add_to_compact(first + number % compact_words * sums.count, number / compact_words, static_cast<i32>(digit));
    }
  } else {
    const Digits<full_digit_bits> digits(amount);
    if (digits.low != 0) atomicAdd(first + digits.number * sums.count, static_cast<u64>(digits.low));
    if (digits.high != 0) atomicAdd(first + (digits.number + 1) * sums.count, static_cast<u64>(digits.high));
  }
}

/// What the words of one sum are worth.
MASKL_INLINE float value_of_words(const ExactSums& sums, i64 index) {
  // From the top, so that digits which cancel do so before anything is rounded.
  double sum = 0;
  for (i32 i = (sums.is_compact ? compact_words : full_words) - 1; i >= 0; --i) {
    const u64 word = sums.words[i * sums.count + index];
    const u32 rank = sums.is_compact ? rank_of(word) : 0;
    const i32 place =
        (static_cast<i32>(rank) * compact_words + i) * (sums.is_compact ? compact_digit_bits : full_digit_bits);
    sum += static_cast<double>(static_cast<i64>(word - word_of(rank, 0))) * power_of_two(place - fraction_bits);
  }
  return static_cast<float>(sum);
}

}  // namespace maskl::device
