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

/// Element `index` of an array of f32, f16, bf16 or e4m3. Any other gives NaN.
inline float load_float(const void* data, DType dtype, std::int64_t index) {
  switch (dtype) {
    case DType::f16: return float_from_f16(static_cast<const std::uint16_t*>(data)[index]);
    case DType::bf16: return float_from_bf16(static_cast<const std::uint16_t*>(data)[index]);
    case DType::e4m3: return float_from_e4m3(static_cast<const std::uint8_t*>(data)[index]);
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

/// Sets element `index` of an array of f32, f16 or bf16.
inline void store_float(void* data, DType dtype, std::int64_t index, float value) {
  switch (dtype) {
    case DType::f16: static_cast<std::uint16_t*>(data)[index] = f16_from_float(value); break;
    case DType::bf16: static_cast<std::uint16_t*>(data)[index] = bf16_from_float(value); break;
    case DType::f32: static_cast<float*>(data)[index] = value; break;
    case DType::boolean:
    case DType::u8:
    case DType::i8:
    case DType::i16:
    case DType::i32:
    case DType::i64:
    case DType::f64:
    case DType::e4m3: std::abort();
  }
}

}  // namespace maskl
