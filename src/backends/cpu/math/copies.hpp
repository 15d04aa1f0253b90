// The functions of a Math that move rows between tensors and panels. Each instruction set compiles its own private
// copy.
#pragma once

#include "backends/cpu/math/math.hpp"
#include "backends/cpu/math/vector.hpp"
#include "core/floats.hpp"

namespace maskl::cpu {
namespace {

template <DType dtype>
inline void widen_row(const void* data, std::int64_t stride, int dim, float* __restrict row) {
  int d = 0;
#ifdef __F16C__
  for (; dtype == DType::f16 && stride == 1 && d + 8 <= dim; d += 8) {
    const auto* halves = reinterpret_cast<const __m128i_u*>(static_cast<const std::uint16_t*>(data) + d);
    _mm256_storeu_ps(row + d, _mm256_cvtph_ps(_mm_loadu_si128(halves)));
  }
#endif
  if (stride == 1) {
    for (; d < dim; ++d) row[d] = load_float(data, dtype, d);
  }
  for (; d < dim; ++d) row[d] = load_float(data, dtype, d * stride);
}

template <DType dtype>
inline void widen_as(const void* const* each, int count, RowFormat format, float* rows) {
  for (int i = 0; i < count; ++i) {
    if (each[i] != nullptr) widen_row<dtype>(each[i], format.stride, format.dim, rows + i * format.dim);
  }
}

[[gnu::flatten]] inline void widen(const void* const* each, int count, RowFormat format, float* rows) {
  switch (format.dtype) {
    case DType::f16: return widen_as<DType::f16>(each, count, format, rows);
    case DType::bf16: return widen_as<DType::bf16>(each, count, format, rows);
    case DType::e4m3: return widen_as<DType::e4m3>(each, count, format, rows);
    case DType::e5m2: return widen_as<DType::e5m2>(each, count, format, rows);
    case DType::f32: return widen_as<DType::f32>(each, count, format, rows);
    case DType::boolean:
    case DType::u8:
    case DType::i8:
    case DType::i16:
    case DType::i32:
    case DType::i64:
    case DType::f64: __builtin_trap();  // The API refuses them as q, k and v.
  }
}

template <DType dtype>
inline void narrow_as(const float* __restrict row, float factor, RowFormat format, void* stored) {
  int d = 0;
  if (format.stride == 1) {
    for (; d < format.dim; ++d) store_float(stored, dtype, d, row[d] * factor);
  }
  for (; d < format.dim; ++d) store_float(stored, dtype, d * format.stride, row[d] * factor);
}

[[gnu::flatten]] inline void narrow(const float* row, float factor, RowFormat format, void* stored) {
  switch (format.dtype) {
    case DType::f16: return narrow_as<DType::f16>(row, factor, format, stored);
    case DType::bf16: return narrow_as<DType::bf16>(row, factor, format, stored);
    case DType::f32: return narrow_as<DType::f32>(row, factor, format, stored);
    case DType::e4m3:
    case DType::e5m2:
    case DType::boolean:
    case DType::u8:
    case DType::i8:
    case DType::i16:
    case DType::i32:
    case DType::i64:
    case DType::f64: __builtin_trap();  // The API refuses them as results.
  }
}

[[gnu::flatten]] inline void to_panel(Vectors rows, float* panel) {
  for (int first = 0; first < panel_rows; first += width, panel += width) {
    int d = 0;
    for (; d + width <= rows.dim; d += width) {
      Floats square[width];
#pragma GCC unroll 16
      for (int i = 0; i < width; ++i) square[i] = first + i < rows.count ? load(rows[first + i] + d) : Floats{};
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < width; ++i) store(panel + (d + i) * panel_rows, square[i]);
    }
    for (; d < rows.dim; ++d) {
      for (int i = 0; i < width; ++i) panel[d * panel_rows + i] = first + i < rows.count ? rows[first + i][d] : 0;
    }
  }
}

[[gnu::flatten]] inline void from_panel(const float* panel, int steps, float* rows) {
  for (int first = 0; first < panel_rows; first += width, panel += width, rows += width * steps) {
    int step = 0;
    for (; step + width <= steps; step += width) {
      Floats square[width];
#pragma GCC unroll 16
      for (int i = 0; i < width; ++i) square[i] = load(panel + (step + i) * panel_rows);
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < width; ++i) store(rows + i * steps + step, square[i]);
    }
    for (; step < steps; ++step) {
      for (int i = 0; i < width; ++i) rows[i * steps + step] = panel[step * panel_rows + i];
    }
  }
}

}  // namespace
}  // namespace maskl::cpu
