#include "backends/cuda/auxiliary/table_copy.hpp"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <span>

#include "backends/cuda/codegen/program.hpp"
#include "backends/cuda/families/forward/table_tile.hpp"
#include "compiler/schedule/override.hpp"

namespace maskl::cuda {

static_assert(abi::most_table_axes == Tensor::max_rank);

std::string TableCopy::source() {
  return emit_file(std::array<std::string_view, 1>{"auxiliary/table_copy.cuh"},
                   emit_entry("maskl_copy_table", abi::table_copy_threads,
                              std::array<std::string, 1>{"TableCopyArguments args"}, "copy_table_kernel(args)"));
}

TableCopy::TableCopy(const DeviceProgram& program, const runtime::Problem& given) : problem_(given) {
  // Whether a copy pays depends on the batch, and it selects other machine code.
  if (!program.table_tile || given.batch_invariant) return;
  const schedule::TileRead& read = *program.table_tile;
  const ir::Graph& graph = program.score.graph();
  const Tensor* table = table_of(read, graph, given);
  if (table == nullptr || table->elements() == 0 || size_of(table->dtype) > 4 || size_of(table->dtype) < 2) return;
  // An axis that is broadcast would have to be written out.
  if (table->strides[read.axes.query] == 0 || table->strides[read.axes.key] == 0) return;
  if (can_load_table_tile(read, graph, given)) return;
  lay_out(*table, read.axes);
  std::ranges::copy(given.arguments, values_.begin());
  values_.at(static_cast<std::size_t>(graph[read.load].imm)) = &copy_;
  problem_.arguments = {values_.data(), given.arguments.size()};
}

void TableCopy::lay_out(const Tensor& table, schedule::TileAxes axes) {
  const auto element_bytes = static_cast<int>(size_of(table.dtype));
  const int piece_keys = abi::table_piece_bytes / element_bytes;
  const std::int64_t row_pieces = ceil_div(table.shape[axes.key], piece_keys);
  Tensor copy = table;
  copy.data = nullptr;
  copy.strides[axes.key] = 1;
  copy.strides[axes.query] = row_pieces * piece_keys;
  std::int64_t elements = table.shape[axes.query] * copy.strides[axes.query];
  std::array<std::size_t, Tensor::max_rank> order{axes.key, axes.query};
  std::size_t rank = 2;
  for (auto axis = static_cast<std::size_t>(table.rank); axis-- > 0;) {
    if (axis == axes.query || axis == axes.key || table.strides[axis] == 0) continue;
    order.at(rank++) = axis;
    copy.strides[axis] = elements;
    elements *= table.shape[axis];
  }
  copy_ = copy;
  if (elements / piece_keys > std::numeric_limits<std::int32_t>::max()) return;

  const auto piece_of = [&](std::size_t axis) { return axis == axes.key ? piece_keys : 1; };
  const std::span copied(order.data(), rank);
  std::ranges::partial_sort(copied, copied.end(), {},
                            [&](std::size_t axis) { return std::abs(table.strides[axis]) * piece_of(axis); });
  arguments_ = {.from = table.data,
                .to = nullptr,
                .axes = {},
                .rank = static_cast<abi::i32>(rank),
                .key_axis = static_cast<abi::i32>(std::ranges::find(order, axes.key) - order.begin()),
                .keys = static_cast<abi::i32>(table.shape[axes.key]),
                .key_stride = table.strides[axes.key],
                .pieces = static_cast<abi::u32>(elements / piece_keys),
                .element_bytes = element_bytes};
  for (std::size_t i = 0; i < rank; ++i) {
    const std::size_t axis = order[i];
    arguments_.axes[i] = {static_cast<abi::u32>(axis == axes.key ? row_pieces : table.shape[axis]),
                          table.strides[axis] * piece_of(axis), copy.strides[axis] * piece_of(axis)};
  }
  bytes_ = static_cast<std::size_t>(elements * element_bytes);
}

bool TableCopy::is_repaid(const schedule::Part& part, bool is_backward) const {
  constexpr double launch_microseconds = 3;
  const abi::Batch& batch = problem_.batch;
  const double pairs = 1.0 * batch.sequences * batch.heads * batch.q.max_len * batch.kv.max_len;
  const bool is_mostly_read = 2 * pairs * arguments_.element_bytes >= static_cast<double>(bytes_);
  // What the copy saves, in units of the part's estimate, which counts no table.
  const double by_tma = part.loads_table_tile ? 1 : 0, by_whole_sectors = arguments_.key_stride != 1 ? 3 : 0;
  const double gain = part.estimate.microseconds * (by_tma + by_whole_sectors) * (is_backward ? 0.5 : 1);
  return schedule::is_forced("copy") ||
         (is_mostly_read &&
          gain > launch_microseconds + schedule::moving_microseconds(2.5 * static_cast<double>(bytes_)));
}

bool TableCopy::take_memory(runtime::Scratch& scratch) {
  arguments_.to = scratch.allocate_if_allowed(bytes_);
  std::get<Tensor>(copy_.held).data = arguments_.to;
  return arguments_.to != nullptr;
}

void TableCopy::launch(const Kernel& kernel, CUstream stream) const {
  kernel.launch({ceil_div(arguments_.pieces, abi::table_copy_threads), abi::table_copy_threads}, stream, {&arguments_});
}

}  // namespace maskl::cuda
