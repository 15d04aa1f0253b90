// MLA's fp8 row: 512 e4m3, an f32 scale for each 128 of them, and 64 bf16. It stands for a row of bf16, so a value
// times its scale is rounded to that. Host and device code share this file.
#pragma once

#include "abi/batch.h"

namespace maskl::abi::scaled_row {

constexpr i32 values = 512;
constexpr i32 dim = 576;
constexpr i32 group = 128;  ///< Values that share a scale.

// In bytes.
constexpr i32 scales_at = values;
constexpr i32 tail_at = scales_at + values / group * 4;
constexpr i32 bytes = tail_at + (dim - values) * 2;

}  // namespace maskl::abi::scaled_row
