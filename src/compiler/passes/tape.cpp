#include "compiler/passes/tape.hpp"

#include <algorithm>
#include <unordered_map>

namespace maskl::passes {
namespace {

using ir::Id;
using ir::index_of;
using ir::Op;

/// The operators that the roots need, operands first. The taller operand goes first, so that a long chain keeps few
/// values waiting, whichever way it leans.
std::vector<Id> tallest_first(const ir::Graph& graph, std::span<const Id> roots) {
  std::vector<std::uint32_t> height(graph.size());
  for (const Id id : graph.post_order(roots)) {
    for (const Id operand : graph[id].args) {
      height[index_of(id)] = std::max(height[index_of(id)], height[index_of(operand)] + 1);
    }
  }
  // A node that has its place, like a leaf, has the height 0.
  const auto height_of = [&](Id id) { return height[index_of(id)]; };
  std::vector<Id> order;
  for (std::vector<Id> path(roots.rbegin(), roots.rend()); !path.empty();) {
    const Id id = path.back();
    if (height_of(id) == 0) {
      path.pop_back();
    } else if (const Id tallest = std::ranges::max(graph[id].args, {}, height_of); height_of(tallest) > 0) {
      path.push_back(tallest);
    } else {
      height[index_of(id)] = 0;
      order.push_back(id);
    }
  }
  return order;
}

class Recorder {
 public:
  Recorder(Tape& tape, const ir::Graph& graph) : tape_(tape), graph_(graph) {}

  void record(std::span<const Id> roots, const std::vector<bool>& exact) {
    for (const Id id : graph_.post_order(roots)) {
      for (const Id operand : graph_[id].args) ++readers_[index_of(operand)];
      if (!graph_[id].args.empty() || graph_[id].op == Op::Const) continue;
      tape_.inputs.push_back(id);
      cell_[index_of(id)] = tape_.cells++;
    }
    for (const Id root : roots) ++readers_[index_of(root)];

    const std::vector<Id> order = tallest_first(graph_, roots);
    std::vector<std::uint32_t> kinds;
    kinds.reserve(order.size());
    for (const Id id : order) kinds.push_back(kind_of(id, exact[index_of(id)]));
    for (std::size_t i = 0; i < order.size(); ++i) add_step(order[i], kinds[i]);
    for (const Id root : roots) tape_.results.push_back(fetch(root));
  }

 private:
  std::uint32_t kind_of(Id id, bool is_exact) {
    const ir::Node& node = graph_[id];
    is_exact &= node.type == ir::Type::Float && !ir::reads_parameter(node.op);
    std::vector<Id> operands;
    for (const Id operand : node.args) {
      const std::int64_t number = 2 * std::ssize(operands) + (is_exact ? 1 : 0);
      operands.push_back(tape_.generic.table_read(Op::Token, number, graph_[operand].type, 0));
    }
    const Id kind = ir::reads_table(node.op) ? tape_.generic.table_read(node.op, node.imm, node.type, 0, operands)
                                             : tape_.generic.make(node.op, operands, node.imm);
    const auto [entry, is_new] = kind_numbers_.emplace(kind, tape_.kinds.size());
    if (is_new) {
      tape_.kinds.push_back(kind);
      tape_.exact_kinds.resize(tape_.generic.size());
      tape_.exact_kinds[index_of(kind)] = is_exact;
    }
    return entry->second;
  }

  std::uint32_t take_cell() {
    if (free_.empty()) return tape_.cells++;
    const std::uint32_t cell = free_.back();
    free_.pop_back();
    return cell;
  }

  /// A constant is loaded for each use, so that it holds no cell between them.
  std::uint32_t fetch(Id id) {
    if (graph_[id].op != Op::Const) return cell_[index_of(id)];
    const std::uint32_t cell = take_cell();
    const auto bits = static_cast<std::uint64_t>(graph_[id].imm);
    tape_.words.insert(tape_.words.end(), {static_cast<std::uint32_t>(tape_.kinds.size()), cell,
                                           static_cast<std::uint32_t>(bits), static_cast<std::uint32_t>(bits >> 32)});
    return cell;
  }

  void add_step(Id id, std::uint32_t kind) {
    const std::vector<Id>& operands = graph_[id].args;
    std::vector<std::uint32_t> cells;
    cells.reserve(operands.size());
    for (const Id operand : operands) cells.push_back(fetch(operand));
    for (std::size_t i = 0; i < operands.size(); ++i) {
      if (graph_[operands[i]].op == Op::Const || --readers_[index_of(operands[i])] == 0) free_.push_back(cells[i]);
    }
    cell_[index_of(id)] = take_cell();
    tape_.words.insert(tape_.words.end(), {kind, cell_[index_of(id)]});
    tape_.words.insert(tape_.words.end(), cells.begin(), cells.end());
  }

  Tape& tape_;
  const ir::Graph& graph_;
  std::vector<std::uint32_t> readers_ = std::vector<std::uint32_t>(graph_.size());
  std::vector<std::uint32_t> cell_ = std::vector<std::uint32_t>(graph_.size());
  std::vector<std::uint32_t> free_;
  std::unordered_map<Id, std::uint32_t> kind_numbers_;
};

}  // namespace

std::size_t compile_cost(const ir::Graph& graph, Id id) {
  const ir::Node& node = graph[id];
  const std::size_t operands = node.args.size();
  if (node.op >= Op::BoxMin) return 60 + 10 * operands;
  switch (node.op) {
    case Op::Const: return 0;
    case Op::Load: return 4 + 4 * operands;
    case Op::Len: return 4 * operands;
    case Op::Prefix: return 8;
    case Op::Segment:
    case Op::In: return 40 + 4 * operands;
    case Op::FloorDiv:
    case Op::Mod: return graph[node.args[1]].op == Op::Const ? 6 : 24;
    case Op::Mix: return 12;
    case Op::Fmod: return 24;
    default: return info_of(node.op).is_costly() ? 8 : 1;
  }
}

std::size_t compile_cost(const ir::Graph& graph, std::span<const Id> roots) {
  std::size_t cost = 0;
  for (const Id id : graph.post_order(roots)) cost += compile_cost(graph, id);
  return cost;
}

Tape::Tape(const ir::Graph& graph, std::span<const Id> roots, const std::vector<bool>& exact)
    : generic(graph.parameters()) {
  Recorder(*this, graph).record(roots, exact);
}

}  // namespace maskl::passes
