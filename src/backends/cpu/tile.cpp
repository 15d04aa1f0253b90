#include "backends/cpu/tile.hpp"

#include <algorithm>

namespace maskl::cpu {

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
  if (in_place_ && pages_.data == nullptr) {
    const float* first = static_cast<const float*>(rows_.data) + runtime::index_of(rows_, b, head, start);
    const int count = tokens.count;
    math_.locate(first, rows_.row_stride, tokens.each.data(), count, each_.data());
    for (int i = 0; wanted != nullptr && i < count; ++i) each_[i] = wanted[i] != 0 ? each_[i] : zeros();
    return;
  }
  for (int i = 0; i < tokens.count; ++i) {
    const bool is_wanted = wanted == nullptr || wanted[i] != 0;
    const auto index = is_wanted ? runtime::index_of(rows_, pages_, b, head, start + tokens.each[i]) : std::nullopt;
    if (!index) {
      each_[i] = zeros();
    } else if (in_place_) {
      each_[i] = static_cast<const float*>(rows_.data) + *index;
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
  const abi::DropoutKeys head = abi::dropout_keys(dropout, static_cast<int>(sequence.b), static_cast<int>(sequence.h));
  keys.for_each_run(first, end, [&](std::int64_t key, int place, int length) {
    call.math.drop(dropout, head, static_cast<int>(sequence.q_offset + row), static_cast<int>(sequence.kv_offset + key),
                   length, panel + place * panel_rows);
  });
}

}  // namespace maskl::cpu
