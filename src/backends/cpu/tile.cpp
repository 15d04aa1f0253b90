#include "backends/cpu/tile.hpp"

#include <algorithm>

namespace maskl::cpu {

TokenTile::TokenTile(const Math& math, const runtime::Rows& rows, DType dtype, int dim, const runtime::PageTable& pages)
    : math_(math),
      rows_(rows),
      pages_(pages),
      dtype_(dtype),
      dim_(dim),
      // Rows that lie far apart tend to share a few cache sets, and then copying them is quicker.
      in_place_(dtype_ == DType::f32 && rows.dim_stride == 1 && rows.row_stride <= dim),
      copies_(static_cast<std::size_t>(tile_columns + 1) * dim) {}

void TokenTile::load(std::int64_t b, std::int64_t head, std::int64_t first, int count, const KeepBits* wanted) {
  for (int i = 0; i < count; ++i) {
    const bool is_wanted = wanted == nullptr || wanted[i] != 0;
    const auto index = is_wanted ? runtime::index_of(rows_, pages_, b, head, first + i) : std::nullopt;
    if (!index) {
      each_[i] = copies_.get() + tile_columns * dim_;  // Zeros.
    } else if (in_place_) {
      each_[i] = static_cast<const float*>(rows_.data) + *index;
    } else {
      math_.widen(rows_.data, dtype_, *index, rows_.dim_stride, dim_, copies_.get() + i * dim_);
      each_[i] = copies_.get() + i * dim_;
    }
  }
}

void KeptPairs::find(const Code& code, const Frame& frame, Block block, std::int64_t first_row, int rows,
                     std::int64_t first_key, int keys) {
  by_any_panel.fill(0);
  for (int row = 0; row < rows; row += panel_rows) {
    KeepBits* keep = by_panel[row / panel_rows].data();
    const KeepBits in_range = rows_in_range(rows - row);
    if (block == Block::full) {
      std::fill_n(keep, keys, in_range);
    } else {
      code.mask(frame.data(), first_row + row, first_key, keys, keep);
    }
    for (int key = 0; key < keys; ++key) by_any_panel[key] |= keep[key] &= in_range;
  }
}

void apply_dropout(const Pass& call, const ir::Point& sequence, std::int64_t row, std::int64_t key, int keys,
                   float* panel) {
  if (!call.signature.dropout) return;
  const abi::Dropout& dropout = call.operands.dropout;
  const abi::DropoutKeys head = abi::dropout_keys(dropout, static_cast<int>(sequence.b), static_cast<int>(sequence.h));
  call.math.drop(dropout, head, static_cast<int>(sequence.q_offset + row), static_cast<int>(sequence.kv_offset + key),
                 keys, panel);
}

}  // namespace maskl::cpu
