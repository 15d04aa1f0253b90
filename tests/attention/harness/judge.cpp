#include "attention/harness/judge.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "attention/harness/words.hpp"
#include "core/floats.hpp"

namespace maskl::test {
namespace {

constexpr double poison = std::numeric_limits<double>::quiet_NaN();

double lse_bound(DType dtype, double lse) {
  if (dtype == DType::e4m3 && std::isfinite(lse)) return std::max(1e-2, 2.5e-3 * std::abs(lse));
  return dtype == DType::f32 ? 1e-4 : 2e-3;
}

std::int64_t entry(const Tensor& list, std::int64_t index) { return static_cast<std::int64_t>(get(list, {index})); }

std::int64_t sequences_in(const Inputs& inputs) {
  return inputs.cu_seqlens_q ? inputs.cu_seqlens_q->shape[0] - 1 : inputs.q.shape[0];
}

/// Every row, or if that costs the reference too much, rows at the edges of tiles and evenly spread ones.
Sizes rows_to_judge(const Inputs& inputs, std::int64_t length) {
  const std::int64_t keys = inputs.page_table ? inputs.page_table->shape[1] * inputs.k.shape[2]
                                              : inputs.k.shape[inputs.cu_seqlens_kv ? 0 : 2];
  const std::int64_t affordable_pairs = on_gpu() ? 1'000'000 : 150'000;
  const std::int64_t step = (length * keys * inputs.q.shape[1] * sequences_in(inputs) / affordable_pairs) | 1;
  Sizes rows;
  for (std::int64_t row = 0; row < length; ++row) {
    if (row % step == 0 || row == length - 1 || row == 127 || row == 128) rows.push_back(row);
  }
  return rows;
}

std::string fault_in_poison(const Tensor& out, const std::optional<Tensor>& lse, std::int64_t used) {
  for (std::int64_t row = 0; row < out.shape[0]; ++row) {
    std::int64_t poisoned = lse && std::isnan(get(*lse, {row})) ? 1 : 0;
    for (std::int64_t d = 0; d < out.shape[1]; ++d) {
      poisoned += std::isnan(load_float(out.data, out.dtype, row * out.strides[0] + d * out.strides[1])) ? 1 : 0;
    }
    if (row < used && poisoned != 0) return words("row", row, "holds", poisoned, "NaNs");
    if (row >= used && poisoned != out.shape[1] + (lse ? 1 : 0)) return words("unused row", row, "was written to");
  }
  return "";
}

std::string fault_in_head(const Outputs& outputs, const Attention& attention, const Inputs& inputs, std::int64_t b,
                          std::int64_t h) {
  const Tensor out = rows_of(outputs.out, inputs.cu_seqlens_q, b, h);
  const auto lse = outputs.lse ? std::optional(rows_of(*outputs.lse, inputs.cu_seqlens_q, b, h)) : std::nullopt;
  std::int64_t used = out.shape[0];
  if (inputs.q_lens) used = std::clamp<std::int64_t>(entry(*inputs.q_lens, b), 0, used);
  if (std::string fault = fault_in_poison(out, lse, used); !fault.empty()) return fault;

  std::vector<experimental::RowIndex> rows;
  for (const std::int64_t row : rows_to_judge(inputs, used)) rows.push_back({b, h, row});
  const std::vector<experimental::ReferenceRow> expected = experimental::reference(attention, inputs, rows);
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const std::int64_t row = rows[i].row;
    const experimental::ReferenceRow& want = expected[i];
    for (std::int64_t d = 0; d < out.shape[1]; ++d) {
      const double got = get(out, {row, d});
      if (std::isinf(want.lse) && got != 0) return words("empty row", row, "holds", got);
      error += (got - want.out[d]) * (got - want.out[d]);
      norm += want.out[d] * want.out[d];
    }
    const double got = lse ? get(*lse, {row}) : want.lse;
    if (got != want.lse && !(std::abs(got - want.lse) <= lse_bound(inputs.q.dtype, want.lse))) {
      return words("the LSE of row", row, "is", got, "and not", want.lse);
    }
  }
  const bool accurate = std::sqrt(error) <= accuracy_bound(inputs.q.dtype) * std::sqrt(norm);
  return accurate ? "" : words("the relative error is", std::sqrt(error / norm));
}

Block tried(const std::function<bool(std::int64_t, std::int64_t)>& keeps, std::int64_t first_row, std::int64_t end_row,
            std::int64_t first_column, std::int64_t end_column) {
  bool some_kept = false;
  bool some_dropped = false;
  for (std::int64_t row = first_row; row < end_row && !(some_kept && some_dropped); ++row) {
    for (std::int64_t column = first_column; column < end_column; ++column) {
      (keeps(row, column) ? some_kept : some_dropped) = true;
    }
  }
  if (!some_kept) return Block::empty;
  return some_dropped ? Block::partial : Block::full;
}

}  // namespace

Tensor rows_of(const Tensor& tensor, const std::optional<Tensor>& starts, std::int64_t b, std::int64_t h) {
  const Tensor head = select(tensor, 1, h);
  return starts ? slice(head, 0, entry(*starts, b), entry(*starts, b + 1)) : select(head, 0, b);
}

Outputs poisoned_outputs(Arena& arena, const Inputs& inputs) {
  Sizes shape(inputs.q.shape.begin(), inputs.q.shape.begin() + inputs.q.rank - 1);
  const Tensor lse = arena.filled(DType::f32, shape, poison);
  shape.push_back(inputs.v.shape[inputs.v.rank - 1]);
  return {arena.filled(output_dtype(inputs.q.dtype), shape, poison), lse};
}

Outputs run(Arena& arena, const Attention& attention, const Inputs& inputs, const RunOptions& options) {
  const Outputs outputs = poisoned_outputs(arena, inputs);
  attention.forward(arena.send(inputs), arena.send(outputs), options);
  arena.fetch(outputs);
  return outputs;
}

std::string fault_in(const Outputs& outputs, const Attention& attention, const Inputs& inputs) {
  for (std::int64_t b = 0; b < sequences_in(inputs); ++b) {
    for (std::int64_t h = 0; h < inputs.q.shape[1]; ++h) {
      const std::string fault = fault_in_head(outputs, attention, inputs, b, h);
      if (!fault.empty()) return words("in sequence", b, "and head", h, fault);
    }
  }
  return "";
}

bool same_bits(const Outputs& first, const Outputs& second) {
  return same_bits(first.out, second.out) && (!first.lse || !second.lse || same_bits(*first.lse, *second.lse));
}

std::string fault_in(const BlockMask& mask, const BlockMaskOptions& options, std::int64_t heads, const Sizes& q_lens,
                     const Sizes& kv_lens, const Oracle& keeps) {
  const std::int64_t height = options.block_rows;
  const std::int64_t width = options.block_columns;
  if (mask.rows * height < std::ranges::max(q_lens) || mask.columns * width < std::ranges::max(kv_lens) ||
      std::ssize(mask.blocks) != mask.batch * mask.heads * mask.rows * mask.columns) {
    return words("the grid is", mask.rows, "by", mask.columns, "with", mask.blocks.size(), "blocks");
  }
  for (std::int64_t plane = 0; plane < std::ssize(q_lens) * heads; ++plane) {
    const std::int64_t b = plane / heads;
    const std::int64_t h = plane % heads;
    for (std::int64_t tile = 0; tile < mask.rows * mask.columns; ++tile) {
      const std::int64_t row = tile / mask.columns;
      const std::int64_t column = tile % mask.columns;
      const Block want =
          tried([&](std::int64_t i, std::int64_t j) { return keeps(b, h, i, j); }, row * height,
                std::min((row + 1) * height, q_lens[b]), column * width, std::min((column + 1) * width, kv_lens[b]));
      const Block got = mask.at(b, h, row, column);
      if (got != want) return words("block", b, h, row, column, "is", int(got), "and not", int(want));
    }
  }
  return "";
}

}  // namespace maskl::test
