#include "backends/cuda/families/forward/table_tile.hpp"

#include <cstdint>
#include <limits>
#include <optional>

#include "backends/cuda/driver/tensor_map.hpp"

namespace maskl::cuda {
namespace {

constexpr std::int64_t chunk_bytes = 16;

/// With the axes of queries and keys last.
Tensor by_planes(const Tensor& table, schedule::TileAxes axes) {
  Tensor moved = table;
  std::size_t next = 0;
  const auto take = [&](std::size_t axis) {
    moved.shape[next] = table.shape[axis];
    moved.strides[next++] = table.strides[axis];
  };
  for (std::size_t axis = 0; axis < static_cast<std::size_t>(table.rank); ++axis) {
    if (axis != axes.query && axis != axes.key) take(axis);
  }
  take(axes.query);
  take(axes.key);
  return moved;
}

std::int64_t stride_bytes(const Tensor& table, int axis) {
  return table.shape[axis] > 1 ? table.strides[axis] * static_cast<std::int64_t>(size_of(table.dtype)) : 0;
}

/// Between the starts of the first and the last plane of queries by keys.
std::int64_t chunks_across_planes(const Tensor& table) {
  std::int64_t bytes = 0;
  for (int axis = 0; axis < table.rank - 2; ++axis) bytes += (table.shape[axis] - 1) * stride_bytes(table, axis);
  return bytes / chunk_bytes;
}

}  // namespace

const Tensor* table_of(const schedule::TileRead& read, const ir::Graph& graph, const runtime::Problem& problem) {
  const auto parameter = static_cast<std::size_t>(graph[read.load].imm);
  const Value* bound = parameter < problem.arguments.size() ? problem.arguments[parameter] : nullptr;
  return bound != nullptr ? std::get_if<Tensor>(&bound->held) : nullptr;
}

bool can_load_table_tile(const schedule::TileRead& read, const ir::Graph& graph, const runtime::Problem& problem) {
  const Tensor* bound = table_of(read, graph, problem);
  if (bound == nullptr || bound->elements() == 0) return false;
  const Tensor table = by_planes(*bound, read.axes);
  const int last = table.rank - 1;
  if (table.strides[last] != 1 || table.strides[last - 1] <= 0 || table.shape[last] > abi::position_limit / 2)
    return false;
  if (reinterpret_cast<std::uintptr_t>(table.data) % chunk_bytes != 0) return false;
  for (int axis = 0; axis < last; ++axis) {
    if (stride_bytes(table, axis) < 0 || stride_bytes(table, axis) % chunk_bytes != 0) return false;
  }
  if (chunks_across_planes(table) >= std::numeric_limits<std::int32_t>::max()) return false;
  const abi::Batch& batch = problem.batch;
  const std::int64_t first_query = read.queries_from_first ? 0 : runtime::known_offset(batch, batch.q).value_or(-1);
  const std::int64_t first_key = read.keys_from_first ? 0 : runtime::known_offset(batch, batch.kv).value_or(-1);
  return first_query >= 0 && first_key >= 0 && first_key * size_of(table.dtype) % chunk_bytes == 0;
}

abi::TensorMap table_map_of(const schedule::TileRead& read, const ir::Graph& graph, const runtime::Problem& problem,
                            int box_queries) {
  const Tensor table = by_planes(*table_of(read, graph, problem), read.axes);
  const int last = table.rank - 1;
  const std::int64_t chunks = chunks_across_planes(table);
  // In units of two bytes, with a head for each chunk. See corner_in_table().
  const runtime::Rows rows{.data = table.data,
                           .outer_count = 1,
                           .row_count = table.shape[last - 1],
                           .head_stride = chunk_bytes / 2,
                           .row_stride = stride_bytes(table, last - 1) / 2};
  const auto columns = static_cast<int>(table.shape[last] * size_of(table.dtype) / 2);
  return tensor_map_of(rows, {columns, static_cast<int>(chunks + 1), box_queries});
}

void describe_table(const schedule::TileRead& read, const ir::Graph& graph, const runtime::Problem& problem,
                    const Target& target, abi::ForwardArguments& arguments) {
  const Tensor table = by_planes(*table_of(read, graph, problem), read.axes);
  const std::int64_t plane_bytes = table.shape[table.rank - 2] * stride_bytes(table, table.rank - 2);
  arguments.table_map = table_map_of(read, graph, problem, arguments.plan.grid.rows.size);
  arguments.streams_table = chunks_across_planes(table) * chunk_bytes + plane_bytes > target.l2_bytes;
}

}  // namespace maskl::cuda
