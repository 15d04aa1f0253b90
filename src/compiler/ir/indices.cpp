#include "compiler/ir/indices.hpp"

#include <algorithm>
#include <vector>

namespace maskl::ir {
namespace {

bool is_constant(const Node& node, std::int64_t value) { return node.op == Op::Const && node.imm == value; }

bool broadcasts(const Node& index) { return index.op == Op::Var && static_cast<Var>(index.imm) <= Var::H; }

}  // namespace

std::span<const Id> indices_of(const Graph& graph, const Node& read) {
  if (read.op == Op::Scalar || read.op == Op::Load || read.op == Op::Len) return read.args;
  return std::span(read.args).first(graph.parameters()[read.imm].type.rank - 1);
}

Id broadcast_index(Graph& graph, std::int64_t parameter, std::size_t axis, Id index) {
  if (!broadcasts(graph[index])) return index;
  const Id zero = graph.integer(0);
  const Id size = graph.make(Op::Len, std::vector(axis, zero), parameter);
  return graph.make(Op::Select, {graph.make(Op::Eq, {size, graph.integer(1)}), zero, index});
}

Id written_index(const Graph& graph, const Node& read, std::size_t axis) {
  const Id index = read.args[axis];
  const Node& choice = graph[index];
  if (choice.op != Op::Select || !is_constant(graph[choice.args[1]], 0) || !broadcasts(graph[choice.args[2]])) {
    return index;
  }
  const Node& test = graph[choice.args[0]];
  if (test.op != Op::Eq || !is_constant(graph[test.args[1]], 1)) return index;
  const Node& size = graph[test.args[0]];
  const bool is_of_this_axis = size.op == Op::Len && size.imm == read.imm && size.args.size() == axis &&
                               std::ranges::all_of(size.args, [&](Id arg) { return is_constant(graph[arg], 0); });
  return is_of_this_axis ? choice.args[2] : index;
}

std::optional<Var> bare_index(const Graph& graph, const Node& read, std::size_t axis) {
  const Node& index = graph[written_index(graph, read, axis)];
  if (index.op != Op::Var || static_cast<Var>(index.imm) > Var::Kv) return std::nullopt;
  return static_cast<Var>(index.imm);
}

}  // namespace maskl::ir
