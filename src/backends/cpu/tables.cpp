#include "backends/cpu/tables.hpp"

#include <array>

#include "backends/cpu/threads.hpp"
#include "core/fail.hpp"

namespace maskl::cpu {

RowLayout::RowLayout(const abi::Axis& axis, runtime::Planes planes, std::int64_t tokens_per_row)
    : axis_(axis),
      planes_(planes),
      tokens_per_row_(tokens_per_row),
      rows_per_head_(axis.starts != nullptr ? axis.packed_tokens / tokens_per_row + planes.sequences + 1
                                            : runtime::ceil_div(axis.max_len, tokens_per_row) * planes.sequences) {}

std::int64_t RowLayout::first_row(std::int64_t b, std::int64_t h) const {
  if (planes_.sequences == 1) b = 0;
  // A packed sequence's last tile may be partly empty, so each sequence starts one row later than its tokens suggest.
  const std::int64_t in_head = axis_.starts != nullptr
                                   ? abi::start_of(axis_, static_cast<abi::i32>(b)) / tokens_per_row_ + b
                                   : runtime::ceil_div(axis_.max_len, tokens_per_row_) * b;
  return (planes_.heads == 1 ? 0 : h) * rows_per_head_ + in_head;
}

std::size_t checked_bytes(std::size_t before, std::int64_t rows, std::int64_t bytes_per_row) {
  std::int64_t bytes = 0;
  if (__builtin_mul_overflow(rows, bytes_per_row, &bytes) || __builtin_add_overflow(bytes, before + 7, &bytes)) {
    fail(ErrorCode::limit, "the plan's size overflows: it has {} rows of {} bytes", rows, bytes_per_row);
  }
  return static_cast<std::size_t>(bytes) / 8 * 8;
}

Tables::Tables(const ir::Graph& graph, const passes::Hoisted& part, const runtime::Problem& problem)
    : graph_(graph),
      part_(part),
      problem_(problem),
      slots_(graph, part),
      shared_frame_(frame_of(slots_, graph, problem.arguments)) {
  for (const passes::CountTable& table : part.counts) {
    const ir::Node& count = graph[table.count];
    const auto& tensor = std::get<Tensor>(problem.arguments[static_cast<std::size_t>(count.imm)]->held);
    // Unlike a token table, it does not depend on its sequence's length.
    runtime::Planes planes(problem.batch, count.uses);
    if ((count.uses & (ir::uses_b | ir::uses_sequence)) == 0) planes.sequences = 1;
    const Counts counts{planes, &tensor, tensor.shape[tensor.rank - 1] + 1, bytes_};
    bytes_ = checked_bytes(bytes_, counts.planes.count(), counts.entries * 4);
    counts_.push_back(counts);
  }
  for (const passes::TokenTable& table : part.tokens) {
    const runtime::Planes planes(problem.batch, graph[table.value].uses);
    const RowLayout layout(table.side == passes::Side::Query ? problem.batch.q : problem.batch.kv, planes);
    tokens_.push_back({planes, layout, bytes_});
    // The last panel of queries reads past its sequence.
    bytes_ = checked_bytes(bytes_, layout.rows() + panel_rows, entry_bytes(table));
  }
}

void Tables::place(const void* memory, const Code& code) {
  memory_ = static_cast<std::byte*>(const_cast<void*>(memory));
  shared_frame_.resize(slots_.end() + code.tape_slots);
}

std::int32_t* Tables::counts_at(std::size_t table, std::int64_t b, std::int64_t h) const {
  const Counts& counts = counts_[table];
  return reinterpret_cast<std::int32_t*>(memory_ + counts.offset) + counts.planes.index_of(b, h) * counts.entries;
}

std::byte* Tables::tokens_at(std::size_t table, std::int64_t b, std::int64_t h) const {
  return memory_ + tokens_[table].offset + tokens_[table].layout.first_row(b, h) * entry_bytes(part_.tokens[table]);
}

ir::Point Tables::point_frame_at(Frame& frame, std::int64_t b, std::int64_t h) const {
  const ir::Point point = runtime::first_point(problem_.batch, b, h);
  frame = shared_frame_;
  set_variables(frame, point);
  for (std::size_t i = 0; i < counts_.size(); ++i) frame[slots_.counts(i)] = reinterpret_cast<Cell>(counts_at(i, b, h));
  for (std::size_t i = 0; i < tokens_.size(); ++i) frame[slots_.tokens(i)] = reinterpret_cast<Cell>(tokens_at(i, b, h));
  return point;
}

void Tables::fill(std::span<TokenFunction* const> functions, int threads) const {
  for (std::size_t i = 0; i < counts_.size(); ++i) fill_counts(i, threads);
  for (std::size_t i = 0; i < tokens_.size(); ++i) fill_tokens(i, functions[i], threads);
}

void Tables::fill_counts(std::size_t table, int threads) const {
  const Counts& counts = counts_[table];
  const std::vector<ir::Id>& operands = graph_[part_.counts[table].count].args;
  const std::size_t value_operand = operands.size() - 2;
  for_each_task(counts.planes.count(), threads, [&](std::int64_t plane) {
    const auto [b, h] = counts.planes[plane];
    // The row and the value are found once for a whole table, which is not worth compiling.
    ir::Interpreter interpreter(graph_, operands, problem_.arguments);
    interpreter.run(runtime::first_point(problem_.batch, b, h));
    std::array<std::int64_t, Tensor::max_rank> indices{};
    for (std::size_t axis = 0; axis < value_operand; ++axis) indices[axis] = interpreter[operands[axis]].integer;
    const ir::Row row = ir::row_of(*counts.tensor, indices);
    const ir::Datum value = interpreter[operands[value_operand]];

    std::int32_t* entries = counts_at(table, b, h);
    entries[0] = 0;
    for (std::int64_t i = 0; i + 1 < counts.entries; ++i) {
      entries[i + 1] = entries[i] + static_cast<std::int32_t>(ir::count(row, value, i, i));
    }
  });
}

void Tables::fill_tokens(std::size_t table, TokenFunction* function, int threads) const {
  const passes::TokenTable& kind = part_.tokens[table];
  const runtime::Planes& planes = tokens_[table].planes;
  for_each_task(planes.count(), threads, [&](std::int64_t plane) {
    const auto [b, h] = planes[plane];
    Frame frame;
    const ir::Point point = point_frame_at(frame, b, h);
    std::byte* entries = tokens_at(table, b, h);
    for_each_token(function, frame, 0, kind.side == passes::Side::Query ? point.q_len : point.kv_len,
                   [&](std::int64_t token, Cell value) {
                     if (kind.narrow) {
                       reinterpret_cast<std::int32_t*>(entries)[token] = static_cast<std::int32_t>(value);
                     } else {
                       reinterpret_cast<Cell*>(entries)[token] = value;
                     }
                   });
  });
}

}  // namespace maskl::cpu
