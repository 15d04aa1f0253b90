// f16, bf16 and e4m3 as bits. Narrowing rounds to nearest, ties to even.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

namespace maskl::ir {
namespace detail {

inline constexpr std::uint32_t f32_infinity = 0x7F800000;

constexpr std::uint32_t shift_rounding(std::uint32_t bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1)) >> count;
}

/// The value of a finite magnitude in a format with the given fraction bits and exponent bias.
template <int fraction, int bias>
constexpr float widen(std::uint32_t magnitude) {
  constexpr float subnormal_step = std::bit_cast<float>((128U - bias - fraction) << 23);
  if (magnitude < 1U << fraction) return static_cast<float>(magnitude) * subnormal_step;
  return std::bit_cast<float>((magnitude << (23 - fraction)) + ((127U - bias) << 23));
}

/// The nearest magnitude in that format, were its exponent unbounded above.
template <int fraction, int bias>
constexpr std::uint32_t narrow(std::uint32_t magnitude) {
  const int exponent = static_cast<int>(magnitude >> 23) - 127 + bias;
  if (exponent > 0) return shift_rounding(magnitude - ((127U - bias) << 23), 23 - fraction);
  return shift_rounding((magnitude & 0x7FFFFF) | 0x800000, std::min(24 - fraction - exponent, 25));
}

}  // namespace detail

constexpr float from_bf16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

constexpr std::uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if ((bits & 0x7FFFFFFF) > detail::f32_infinity) return 0x7FC0;
  return static_cast<std::uint16_t>(detail::shift_rounding(bits, 16));
}

constexpr float from_f16(std::uint16_t bits) {
  const std::uint32_t magnitude = bits & 0x7FFFU;
  if (magnitude > 0x7C00) return std::numeric_limits<float>::quiet_NaN();
  const float value = magnitude == 0x7C00 ? std::numeric_limits<float>::infinity() : detail::widen<10, 15>(magnitude);
  return (bits & 0x8000) != 0 ? -value : value;
}

constexpr std::uint16_t to_f16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7FFFFFFF;
  if (magnitude > detail::f32_infinity) return 0x7E00;
  return static_cast<std::uint16_t>((bits >> 31 << 15) | std::min(detail::narrow<10, 15>(magnitude), 0x7C00U));
}

constexpr float from_e4m3(std::uint8_t bits) {
  const std::uint32_t magnitude = bits & 0x7FU;
  if (magnitude == 0x7F) return std::numeric_limits<float>::quiet_NaN();
  return (bits & 0x80) != 0 ? -detail::widen<3, 7>(magnitude) : detail::widen<3, 7>(magnitude);
}

/// Saturates at 448, since the format has no infinity.
constexpr std::uint8_t to_e4m3(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7FFFFFFF;
  if (magnitude > detail::f32_infinity) return 0x7F;
  return static_cast<std::uint8_t>((bits >> 31 << 7) | std::min(detail::narrow<3, 7>(magnitude), 0x7EU));
}

}  // namespace maskl::ir
