#include "backends/cpu/token_reader.hpp"

#include <algorithm>
#include <cstring>

#include "abi/scaled_rows.h"
#include "core/floats.hpp"

namespace maskl::cpu {
namespace {

/// The first `dim` columns of one of MLA's fp8 rows.
void widen_scaled(const Math& math, const void* stored, int dim, float* row) {
  namespace layout = abi::scaled_row;
  const auto* const bytes = static_cast<const std::byte*>(stored);
  const void* const tail = bytes + layout::tail_at;
  math.widen(&stored, 1, {DType::e4m3, 1, layout::values}, row);
  for (int first = 0; first < layout::values; first += layout::group) {
    const float scale = load_float(bytes + layout::scales_at, DType::f32, first / layout::group);
    for (int d = first; d < first + layout::group; ++d) row[d] = float_from_bf16(bf16_from_float(row[d] * scale));
  }
  math.widen(&tail, 1, {DType::bf16, 1, dim - layout::values}, row + layout::values);
}

bool is_usable_in_place(const runtime::Rows& rows, DType dtype, int dim) {
  if (rows.dim_stride != 1) return false;
  // Rows that lie far apart tend to share a few cache sets, and then copying them is quicker.
  if (dtype == DType::f32) return rows.row_stride <= dim;
  const bool has_aligned_pairs = reinterpret_cast<std::uintptr_t>(rows.data) % sizeof(float) == 0 &&
                                 (rows.outer_stride | rows.head_stride | rows.row_stride) % 2 == 0;
  return dtype == DType::bf16 && has_aligned_pairs;
}

}  // namespace

TokenReader::TokenReader(const Math& math, const runtime::Rows& rows, DType dtype, int dim,
                         const runtime::PageTable& pages)
    : math_(math),
      finder_(math, rows, dtype, dim, pages),
      dim_(dim),
      in_place_(is_usable_in_place(rows, dtype, dim)),
      floats_(static_cast<std::size_t>(tile_columns + 1) * dim) {}

Vectors TokenReader::point_at(const float* copies, int dim, const StoredRows& stored, Each& each) const {
  const int count = stored.count;
  for (int i = 0; i < count; ++i) each[i] = stored.each[i] != nullptr ? copies + i * dim : zeros();
  return {each.data(), count, dim};
}

Vectors TokenReader::floats(const StoredRows& stored) {
  const RowFormat format = finder_.format();
  if (in_place_ && format.dtype == DType::f32) return {stored.each.data(), stored.count, dim_};
  if (format.dtype == DType::u8) {
    for (int i = 0; i < stored.count; ++i) {
      if (stored.each[i] != nullptr) widen_scaled(math_, stored.each[i], dim_, floats_.get() + i * dim_);
    }
  } else {
    math_.widen(stored.each.data(), stored.count, format, floats_.get());
  }
  return point_at(floats_.get(), dim_, stored, each_of_floats_);
}

Vectors TokenReader::pairs(const StoredRows& stored) {
  const int words = dim_ / 2;
  if (in_place_) return {stored.each.data(), stored.count, words};
  const std::int64_t stride = finder_.format().stride;
  pairs_.resize(static_cast<std::size_t>(tile_columns) * words);
  for (int i = 0; i < stored.count; ++i) {
    const auto* const row = static_cast<const std::uint16_t*>(stored.each[i]);
    auto* const copy = reinterpret_cast<std::byte*>(&pairs_[i * words]);
    for (int d = 0; row != nullptr && d < dim_; ++d) std::memcpy(copy + d * sizeof *row, row + d * stride, sizeof *row);
  }
  return point_at(pairs_.data(), words, stored, each_of_pairs_);
}

void lay_out(const Math& math, Method method, Vectors parts, int first, int dim, float* queries) {
  if (method == Method::by_row) {
    for (int row = 0; row < parts.count; ++row) std::copy_n(parts[row], parts.dim, queries + row * dim + first);
    return;
  }
  const int to_a_step = method == Method::by_pairs ? 2 : 1;
  for (int row = 0; row < parts.count; row += panel_rows) {
    math.to_panel({parts.each + row, std::min(parts.count - row, panel_rows), parts.dim},
                  queries + (row * dim + first * panel_rows) / to_a_step);
  }
}

}  // namespace maskl::cpu
