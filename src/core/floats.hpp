// The narrow float formats, as bits. Narrowing rounds to nearest, ties to even. Loops over these functions vectorise.
#pragma once

#include <bit>
#include <cstdint>
#include <cstdlib>
#include <limits>

#include "maskl/tensor.hpp"

namespace maskl {

inline float float_from_bf16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

inline std::uint16_t bf16_from_float(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  return static_cast<std::uint16_t>(is_nan ? 0x7fc0U : (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}

inline float float_from_f16(std::uint16_t bits) {
  const std::uint32_t magnitude = bits & 0x7fffU;
  const std::uint32_t rebiased = (magnitude << 13) + (magnitude >= 0x7c00U ? 0x70000000U : 0x38000000U);
  const auto subnormal = std::bit_cast<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
  return std::bit_cast<float>((magnitude < 0x400U ? subnormal : rebiased) | ((bits & 0x8000U) << 16));
}

inline std::uint16_t f16_from_float(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  // Adding one half leaves a subnormal's rounded bits at the end of the sum.
  const std::uint32_t subnormal = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3f000000U;
  const std::uint32_t normal = (magnitude - 0x38000000U + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
  const std::uint32_t too_large = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
  const std::uint32_t result = magnitude >= 0x47800000U ? too_large : (magnitude < 0x38800000U ? subnormal : normal);
  return static_cast<std::uint16_t>(result | ((bits >> 16) & 0x8000U));
}

inline float float_from_e4m3(std::uint8_t bits) {
  const std::uint32_t magnitude = bits & 0x7fU;
  const std::uint32_t rebiased = magnitude == 0x7fU ? 0x7fc00000U : (magnitude << 20) + 0x3c000000U;
  const auto subnormal = std::bit_cast<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-9F);
  return std::bit_cast<float>((magnitude < 8U ? subnormal : rebiased) | ((bits & 0x80U) << 24));
}

inline float float_from_e5m2(std::uint8_t bits) { return float_from_f16(static_cast<std::uint16_t>(bits << 8)); }

/// What rounds past the largest finite value gets the bits `too_large`.
template <std::uint32_t mantissa_bits, std::uint32_t too_large>
inline std::uint8_t float8_from_float(float value) {
  constexpr std::uint32_t bias = (1U << (6 - mantissa_bits)) - 1, dropped = 23 - mantissa_bits;
  constexpr std::uint32_t rebias = (127 - bias) << 23, least_normal = rebias + (1U << 23);
  // A float whose last bit is worth the least subnormal.
  constexpr std::uint32_t coarse = least_normal + (dropped << 23);
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  const std::uint32_t subnormal =
      std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + std::bit_cast<float>(coarse)) - coarse;
  const std::uint32_t normal =
      (magnitude - rebias + (1U << (dropped - 1)) - 1 + ((magnitude >> dropped) & 1U)) >> dropped;
  const std::uint32_t result = magnitude < least_normal ? subnormal : (normal < too_large ? normal : too_large);
  return static_cast<std::uint8_t>((magnitude > 0x7f800000U ? 0x7fU : result) | ((bits >> 24) & 0x80U));
}

inline std::uint8_t e4m3_from_float(float value) { return float8_from_float<3, 0x7f>(value); }
inline std::uint8_t e5m2_from_float(float value) { return float8_from_float<2, 0x7c>(value); }

/// Element `index` of an array of floats of up to 32 bits. Any other gives NaN.
inline float load_float(const void* data, DType dtype, std::int64_t index) {
  switch (dtype) {
    case DType::f16: return float_from_f16(static_cast<const std::uint16_t*>(data)[index]);
    case DType::bf16: return float_from_bf16(static_cast<const std::uint16_t*>(data)[index]);
    case DType::e4m3: return float_from_e4m3(static_cast<const std::uint8_t*>(data)[index]);
    case DType::e5m2: return float_from_e5m2(static_cast<const std::uint8_t*>(data)[index]);
    case DType::f32: return static_cast<const float*>(data)[index];
    case DType::boolean:
    case DType::u8:
    case DType::i8:
    case DType::i16:
    case DType::i32:
    case DType::i64:
    case DType::f64: break;
  }
  return std::numeric_limits<float>::quiet_NaN();
}

/// Sets element `index` of an array of floats of up to 32 bits.
inline void store_float(void* data, DType dtype, std::int64_t index, float value) {
  switch (dtype) {
    case DType::f16: static_cast<std::uint16_t*>(data)[index] = f16_from_float(value); break;
    case DType::bf16: static_cast<std::uint16_t*>(data)[index] = bf16_from_float(value); break;
    case DType::e4m3: static_cast<std::uint8_t*>(data)[index] = e4m3_from_float(value); break;
    case DType::e5m2: static_cast<std::uint8_t*>(data)[index] = e5m2_from_float(value); break;
    case DType::f32: static_cast<float*>(data)[index] = value; break;
    case DType::boolean:
    case DType::u8:
    case DType::i8:
    case DType::i16:
    case DType::i32:
    case DType::i64:
    case DType::f64: std::abort();
  }
}

}  // namespace maskl
