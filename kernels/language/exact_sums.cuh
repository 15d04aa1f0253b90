// Sums of floats that do not depend on the order of their additions: each is a fixed-point number as wide as f32's
// range, in digits of 32 bits. A digit is kept in 64, so 2^31 additions need no carry.
#pragma once

#include "abi/backward.h"
#include "ptx/common.cuh"

namespace maskl::device {

constexpr i32 digit_bits = 32;
/// The lowest digit counts in 2 to the minus this.
constexpr i32 fraction_bits = 150;

/// Adds exactly if there are digits. An infinity or a NaN goes to the float, where order does not matter either.
MASKL_INLINE void add_to(const ExactSums& sums, float* sum, float amount) {
  const u32 bits = __float_as_uint(amount);
  const u32 field = bits >> 23 & 0xff;
  if (sums.digits == nullptr || field == 0xff) {
    atomicAdd(sum, amount);
    return;
  }
  const u32 exponent = max(field, 1U);
  const i64 magnitude = (bits & 0x7fffff) | (field != 0 ? 0x800000 : 0);
  const i64 shifted = (amount < 0 ? -magnitude : magnitude) * (1LL << exponent % digit_bits);
  u64* digits = sums.digits + (sum - sums.floats) * exact_digits + exponent / digit_bits;
  atomicAdd(digits, static_cast<u64>(static_cast<u32>(shifted)));
  atomicAdd(digits + 1, static_cast<u64>(shifted >> digit_bits));
}

/// What one sum's digits are worth.
MASKL_INLINE float value_of_digits(const u64* digits) {
  // From the top, so that digits which cancel do so before anything is rounded.
  double sum = 0;
#pragma unroll
  for (i32 i = exact_digits - 1; i >= 0; --i)
    sum = sum * (1LL << digit_bits) + static_cast<double>(static_cast<i64>(digits[i]));
  return static_cast<float>(sum * __longlong_as_double(static_cast<i64>(1023 - fraction_bits) << 52));
}

}  // namespace maskl::device
