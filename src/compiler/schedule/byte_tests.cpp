#include "compiler/schedule/byte_tests.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <unordered_map>

namespace maskl::schedule {
namespace {

using ir::Id;
using ir::Op;

bool varies(const ir::Graph& graph, Id id) { return (graph[id].uses & (ir::uses_q | ir::uses_kv)) != 0; }

/// Whether an index is the position, plus or minus what is the same throughout a tile.
bool follows(const ir::Graph& graph, Id index, ir::Var position) {
  while (graph[index].op == Op::Add || graph[index].op == Op::Sub) {
    const ir::Node& node = graph[index];
    const bool second_varies = varies(graph, node.args[1]);
    if (second_varies && (node.op == Op::Sub || varies(graph, node.args[0]))) return false;
    index = node.args[second_varies ? 1 : 0];
  }
  return graph[index].op == Op::Var && graph[index].imm == static_cast<std::int64_t>(position);
}

std::optional<ByteTest> as_byte_of_pair(const ir::Graph& graph, Id id) {
  const ir::Node& node = graph[id];
  if (node.op != Op::Load || is_real(node.type) || size_of(graph.parameters()[node.imm].type.dtype) != 1)
    return std::nullopt;
  if (std::ranges::count_if(node.args, [&](Id index) { return varies(graph, index); }) != 2) return std::nullopt;
  const auto axis_of = [&](ir::Var position) {
    const auto found = std::ranges::find_if(node.args, [&](Id index) { return follows(graph, index, position); });
    return static_cast<std::size_t>(found - node.args.begin());
  };
  const ByteTest read{id, id, axis_of(ir::Var::Q), axis_of(ir::Var::Kv)};
  if (std::max(read.query_axis, read.key_axis) == node.args.size()) return std::nullopt;
  return read;
}

}  // namespace

std::vector<ByteTest> byte_tests_in(const ir::Graph& graph, Id mask) {
  std::vector<ByteTest> tests;
  std::unordered_map<Id, ByteTest> numbers;  // Those that vary by one byte alone.
  const auto by_operands = [&](Id id) -> std::optional<ByteTest> {
    std::optional<ByteTest> read;
    for (const Id operand : graph[id].args) {
      if (!varies(graph, operand)) continue;
      const auto found = numbers.find(operand);
      if (found == numbers.end() || (read && read->load != found->second.load)) return std::nullopt;
      read = found->second;
    }
    return read;
  };
  for (const Id id : graph.post_order(std::array{mask})) {
    std::optional<ByteTest> read = as_byte_of_pair(graph, id);
    if (!read) read = by_operands(id);
    if (!read) continue;
    read->test = id;
    if (graph[id].type == ir::Type::Bool) {
      tests.push_back(*read);
    } else {
      numbers.emplace(id, *read);
    }
  }
  return tests;
}

}  // namespace maskl::schedule
