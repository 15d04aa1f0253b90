#include "compiler/schedule/form.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include "abi/batch.h"

namespace maskl::schedule {
namespace {

constexpr std::int64_t every_position = abi::position_limit;

bool is_of_pairs(const ir::Node& node) { return (node.uses & ir::uses_q) != 0 && (node.uses & ir::uses_kv) != 0; }

/// A guess, from the conditions that must all hold: two of them relate q to kv, or one is an equality.
bool cuts_both_ends(const ir::Graph& graph, ir::Id id) {
  while (graph[id].op == ir::Op::And) {
    const std::vector<ir::Id>& sides = graph[id].args;
    if (is_of_pairs(graph[sides[0]]) && is_of_pairs(graph[sides[1]])) return true;
    id = sides[is_of_pairs(graph[sides[0]]) ? 0 : 1];
  }
  return is_of_pairs(graph[id]) && graph[id].op == ir::Op::Eq;
}

std::int64_t constant_divisor(const ir::Graph& graph, const ir::Node& node) {
  if (node.op != ir::Op::FloorDiv && node.op != ir::Op::Shr) return 1;
  const ir::Node& by = graph[node.args[1]];
  if (by.op != ir::Op::Const || by.imm < 1) return 1;
  return node.op == ir::Op::Shr ? std::int64_t{1} << std::min<std::int64_t>(by.imm, 30)
                                : std::min(by.imm, every_position);
}

/// By node: over how many neighbouring positions of one side its value stays the same.
std::vector<std::int64_t> steps_along(const ir::Graph& graph, const passes::Hoisted& mask, ir::Uses side) {
  std::vector<ir::Id> roots;
  roots.reserve(mask.tokens.size() + 1);
  for (const passes::TokenTable& table : mask.tokens) roots.push_back(table.value);
  roots.push_back(mask.value);
  std::vector<std::int64_t> steps(graph.size(), every_position);
  for (const ir::Id id : graph.post_order(roots)) {
    const ir::Node& node = graph[id];
    if ((node.uses & side) == 0) continue;
    std::int64_t step = node.op == ir::Op::Var ? 1 : every_position;
    if (node.op == ir::Op::Token) step = steps[ir::index_of(mask.tokens[static_cast<std::size_t>(node.imm)].value)];
    for (const ir::Id operand : node.args) step = std::min(step, steps[ir::index_of(operand)]);
    steps[ir::index_of(id)] = std::min(step * constant_divisor(graph, node), every_position);
  }
  return steps;
}

}  // namespace

MaskForm form_of(const ir::Graph& graph, const passes::Hoisted& mask) {
  const std::vector<std::int64_t> queries = steps_along(graph, mask, ir::uses_q);
  const std::vector<std::int64_t> keys = steps_along(graph, mask, ir::uses_kv);
  MaskForm form{.relates_positions = is_of_pairs(graph[mask.value]),
                .has_short_rows = cuts_both_ends(graph, mask.value)};
  for (const ir::Id id : graph.post_order(std::array{mask.value})) {
    const ir::Node& node = graph[id];
    form.has_alternatives |= node.op == ir::Op::Or && is_of_pairs(node);
    if ((node.op != ir::Op::Load && node.op != ir::Op::In) || !is_of_pairs(node)) continue;
    form.layout_queries = std::min(queries[ir::index_of(id)], form.has_layout ? form.layout_queries : every_position);
    form.layout_keys = std::min(keys[ir::index_of(id)], form.has_layout ? form.layout_keys : every_position);
    form.has_layout = true;
  }
  return form;
}

}  // namespace maskl::schedule
