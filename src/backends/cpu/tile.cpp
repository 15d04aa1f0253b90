#include "backends/cpu/tile.hpp"

#include <algorithm>
#include <limits>

#include "abi/scaled_rows.h"
#include "core/floats.hpp"

namespace maskl::cpu {
namespace {

/// The first `dim` columns of one of MLA's fp8 rows.
void widen_scaled(const Math& math, const std::byte* bytes, int dim, float* row) {
  namespace layout = abi::scaled_row;
  math.widen(bytes, DType::e4m3, 0, 1, layout::values, row);
  for (int first = 0; first < layout::values; first += layout::group) {
    const float scale = load_float(bytes + layout::scales_at, DType::f32, first / layout::group);
    for (int d = first; d < first + layout::group; ++d) row[d] = float_from_bf16(bf16_from_float(row[d] * scale));
  }
  math.widen(bytes + layout::tail_at, DType::bf16, 0, 1, dim - layout::values, row + layout::values);
}

}  // namespace

float float_in(const runtime::Rows& rows, std::int64_t b, std::int64_t head, std::int64_t row) {
  if (const std::optional<std::int64_t> index = find_row(rows, b, head, row))
    return static_cast<const float*>(rows.data)[*index];
  return rows.order->padding == abi::Padding::infinity ? std::numeric_limits<float>::infinity() : 0;
}

Tokens Tokens::in_order(std::int64_t first, int count) {
  Tokens tokens{.count = count, .are_in_order = true};
  for (int i = 0; i < count; ++i) tokens.each[i] = static_cast<std::int32_t>(first + i);
  return tokens;
}

TokenTile::TokenTile(const Math& math, const runtime::Rows& rows, DType dtype, int dim, const runtime::PageTable& pages)
    : math_(math),
      rows_(rows),
      pages_(pages),
      dtype_(dtype),
      dim_(dim),
      // Rows that lie far apart tend to share a few cache sets, and then copying them is quicker.
      in_place_(dtype_ == DType::f32 && rows.dim_stride == 1 && rows.row_stride <= dim),
      copies_(static_cast<std::size_t>(tile_columns + 1) * dim) {}

void TokenTile::load(std::int64_t b, std::int64_t head, std::int64_t start, const Tokens& tokens,
                     const KeepBits* wanted) {
  if (in_place_ && pages_.data == nullptr && rows_.order == nullptr) {
    const float* first = static_cast<const float*>(rows_.data) + runtime::index_of(rows_, b, head, start);
    const int count = tokens.count;
    math_.locate(first, rows_.row_stride, tokens.each.data(), count, each_.data());
    for (int i = 0; wanted != nullptr && i < count; ++i) each_[i] = wanted[i] != 0 ? each_[i] : zeros();
    return;
  }
  for (int i = 0; i < tokens.count; ++i) {
    const bool is_wanted = wanted == nullptr || wanted[i] != 0;
    const std::int64_t row = start + tokens.each[i];
    std::optional<std::int64_t> index;
    if (is_wanted)
      index = pages_.data != nullptr ? runtime::index_of(rows_, pages_, b, head, row) : find_row(rows_, b, head, row);
    if (!index) {
      each_[i] = zeros();
    } else if (in_place_) {
      each_[i] = static_cast<const float*>(rows_.data) + *index;
    } else if (dtype_ == DType::u8) {
      widen_scaled(math_, static_cast<const std::byte*>(rows_.data) + *index, dim_, copies_.get() + i * dim_);
      each_[i] = copies_.get() + i * dim_;
    } else {
      math_.widen(rows_.data, dtype_, *index, rows_.dim_stride, dim_, copies_.get() + i * dim_);
      each_[i] = copies_.get() + i * dim_;
    }
  }
}

bool KeptPairs::find(TileMask mask, const Queries& queries, const Tokens& keys) {
  by_any_panel.fill(0);
  for (int row = 0; row < queries.count; row += panel_rows) {
    KeepBits* keep = by_panel[row / panel_rows].data();
    const KeepBits in_range = rows_in_range(queries.count - row);
    if (mask.function == nullptr) {
      std::fill_n(keep, keys.count, in_range);
    } else {
      keys.for_each_run(0, keys.count, [&](std::int64_t key, int place, int length) {
        mask.function(mask.frame->data(), queries.first + row, key, length, keep + place);
      });
    }
    for (int key = 0; key < keys.count; ++key) by_any_panel[key] |= keep[key] &= in_range;
  }
  return by_any_panel != decltype(by_any_panel){};
}

void apply_dropout(const Pass& call, const ir::Point& sequence, std::int64_t row, const Tokens& keys, int first,
                   int end, float* panel) {
  if (!call.kernel_key.dropout) return;
  const abi::Dropout& dropout = call.operands.dropout;
  const auto b = static_cast<abi::i32>(sequence.b), h = static_cast<abi::i32>(sequence.h);
  const auto position_of = [&](const abi::Dropout::Side& side, std::int64_t offset, std::int64_t token) {
    const auto seen = static_cast<abi::i32>(offset + token);
    return side.order.tokens != nullptr ? position_in(side, b, h, seen) : seen;
  };
  std::array<abi::i32, panel_rows> queries{};
  std::array<abi::i32, tile_columns> positions{};
  for (int i = 0; i < panel_rows; ++i) queries[i] = position_of(dropout.queries, sequence.q_offset, row + i);
  for (int i = first; i < end; ++i) positions[i - first] = position_of(dropout.keys, sequence.kv_offset, keys.each[i]);
  call.math.drop(dropout, abi::dropout_keys(dropout, b, h), queries.data(), positions.data(), end - first, panel);
}

}  // namespace maskl::cpu
