#include "backends/cpu/tile.hpp"

#include <algorithm>
#include <limits>

namespace maskl::cpu {

float float_in(const runtime::Rows& rows, std::int64_t b, std::int64_t head, std::int64_t row) {
  if (const std::optional<std::int64_t> index = find_row(rows, b, head, row))
    return static_cast<const float*>(rows.data)[*index];
  return rows.order->padding == abi::Padding::infinity ? std::numeric_limits<float>::infinity() : 0;
}

Method method_for_panels(const Pass& call) {
  const runtime::KernelKey& key = call.kernel_key;
  const bool is_bf16 = key.q_dtype == DType::bf16 && key.kv_dtype == DType::bf16;
  const bool is_even = (key.head_dim | key.value_dim | call.operands.tail_dim) % 2 == 0;
  return call.math.by_pairs != nullptr && is_bf16 && is_even ? Method::by_pairs : Method::by_panel;
}

Tokens Tokens::in_order(std::int64_t first, int count) {
  Tokens tokens{.count = count, .are_in_order = true};
  for (int i = 0; i < count; ++i) tokens.each[i] = static_cast<std::int32_t>(first + i);
  return tokens;
}

void KeptPairs::find(TileMask mask, const Queries& queries, const Tokens& keys) {
  by_any_panel.fill(0);
  for (int row = 0; row < queries.count; row += panel_rows) {
    KeepBits* keep = by_panel[row / panel_rows].data();
    const KeepBits in_range = rows_in_range(queries.count - row);
    if (mask.function == nullptr) {
      std::fill_n(keep, keys.count, in_range);
    } else {
      keys.for_each_run([&](std::int64_t key, int place, int length) {
        mask.function(mask.frame->data(), queries.first + row, key, length, keep + place);
      });
    }
    std::fill(keep + keys.count, keep + tile_columns, 0);
    for (int key = 0; key < tile_columns; ++key) by_any_panel[key] |= keep[key] &= in_range;
  }
}

void apply_dropout(const Pass& call, const ir::Point& sequence, std::int64_t row, const Tokens& keys, float* panel) {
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
  for (int i = 0; i < keys.count; ++i) positions[i] = position_of(dropout.keys, sequence.kv_offset, keys.each[i]);
  call.math.drop(dropout, abi::dropout_keys(dropout, b, h), queries.data(), positions.data(), keys.count, panel);
}

}  // namespace maskl::cpu
