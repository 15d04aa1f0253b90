// The host's one meaning of each scalar operator, as grammar/arithmetic.md states it.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "compiler/ir/op.hpp"

namespace maskl::ir {

inline constexpr std::int64_t least_int = std::numeric_limits<std::int64_t>::min();
inline constexpr std::int64_t greatest_int = std::numeric_limits<std::int64_t>::max();

constexpr std::int64_t wrapping_add(std::int64_t x, std::int64_t y) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(x) + static_cast<std::uint64_t>(y));
}
constexpr std::int64_t wrapping_sub(std::int64_t x, std::int64_t y) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(x) - static_cast<std::uint64_t>(y));
}
constexpr std::int64_t wrapping_mul(std::int64_t x, std::int64_t y) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(x) * static_cast<std::uint64_t>(y));
}

constexpr std::int64_t floor_div(std::int64_t x, std::int64_t y) {
  if (y == 0) return 0;
  if (y == -1) return wrapping_sub(0, x);
  return x / y - (x % y != 0 && (x < 0) != (y < 0) ? 1 : 0);
}
constexpr std::int64_t floor_mod(std::int64_t x, std::int64_t y) {
  return y == 0 ? 0 : wrapping_sub(x, wrapping_mul(floor_div(x, y), y));
}

constexpr std::int64_t shift_left(std::int64_t x, std::int64_t count) {
  return count < 0 || count > 63 ? 0 : x << count;
}
constexpr std::int64_t shift_right(std::int64_t x, std::int64_t count) {
  return x >> (count < 0 || count > 63 ? 63 : count);
}

constexpr std::int64_t ilog2(std::int64_t x) {
  return x <= 0 ? -1 : 63 - std::countl_zero(static_cast<std::uint64_t>(x));
}

inline constexpr std::uint64_t mix_increment = 0x9E3779B97F4A7C15;
inline constexpr std::uint64_t mix_first_factor = 0xBF58476D1CE4E5B9;
inline constexpr std::uint64_t mix_second_factor = 0x94D049BB133111EB;

/// One step of hash(): SplitMix64's output function, without its lowest bit. Never negative.
constexpr std::int64_t mix(std::int64_t state, std::int64_t x) {
  std::uint64_t z = static_cast<std::uint64_t>(state ^ x) + mix_increment;
  z = (z ^ (z >> 30)) * mix_first_factor;
  z = (z ^ (z >> 27)) * mix_second_factor;
  return static_cast<std::int64_t>((z ^ (z >> 31)) >> 1);
}

/// Towards zero and saturating. NaN gives 0.
inline std::int64_t to_int(double x) {
  if (std::isnan(x)) return 0;
  if (x >= 0x1p63) return greatest_int;
  return x <= -0x1p63 ? least_int : static_cast<std::int64_t>(x);
}

/// An operator from Ints or Bools to an Int or a Bool. One that takes one operand ignores y.
std::int64_t apply_int(Op op, std::int64_t x, std::int64_t y = 0);
/// An operator from reals to a real, before any rounding to 32 bits.
double apply_double(Op op, double x, double y = 0);
/// The reproducible result. For + - * / and sqrt, rounding through a double gives IEEE's 32-bit result.
inline float apply_float(Op op, float x, float y = 0) { return static_cast<float>(apply_double(op, x, y)); }

/// A value of any type. The member that the type does not use is 0.
struct Datum {
  std::int64_t integer = 0;  ///< An Int, or a Bool as 0 or 1.
  double real = 0;           ///< A real. 32 bits hold a Float unless it was computed in float64.

  bool operator==(const Datum&) const = default;
};

/// Any operator whose arity is 1 or 2, on operands of the given type.
Datum apply(Op op, Type operands, Datum x, Datum y, bool in_float64 = false);

}  // namespace maskl::ir
