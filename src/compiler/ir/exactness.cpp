#include "compiler/ir/exactness.hpp"

namespace maskl::ir {
namespace {

/// Whether a rounding error in an operand can move the result by a whole step.
bool is_decision(const Node& node) { return !is_real(node.type) || info_of(node.op).curve == Curve::Steps; }

}  // namespace

std::vector<bool> reproducible_floats(const Graph& graph, std::span<const Id> roots) {
  std::vector<bool> decides(graph.size());
  std::vector<bool> reproducible(graph.size());
  const std::vector<Id> order = graph.post_order(roots);
  for (std::size_t i = order.size(); i-- > 0;) {
    const Node& node = graph[order[i]];
    const std::size_t index = index_of(order[i]);
    reproducible[index] = decides[index] && node.type == Type::Float && (node.uses & uses_score) == 0;
    if (!decides[index] && !is_decision(node)) continue;
    for (const Id arg : node.args) decides[index_of(arg)] = true;
  }
  return reproducible;
}

}  // namespace maskl::ir
