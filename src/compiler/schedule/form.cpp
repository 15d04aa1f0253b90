#include "compiler/schedule/form.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "abi/batch.h"
#include "compiler/ir/interpreter.hpp"

namespace maskl::schedule {
namespace {

constexpr std::int64_t every_position = abi::position_limit;

bool is_of_pairs(const ir::Node& node) { return (node.uses & ir::uses_q) != 0 && (node.uses & ir::uses_kv) != 0; }

/// A guess at how many ends of a token's pairs are cut off: for most tokens, and for those that lose the fewest.
struct Cuts {
  static constexpr int both = 2;
  int usual = 0;
  int fewest = 0;

  bool spares_some() const { return usual == both && fewest < both; }
};

Cuts cuts_of(const ir::Graph& graph, ir::Id root, ir::Uses side) {
  std::vector<Cuts> cuts(graph.size());
  // Under `||`, a condition on one side is taken to hold for a few tokens.
  const auto as_alternative = [&](ir::Id id) {
    if (is_of_pairs(graph[id])) return cuts[ir::index_of(id)];
    return Cuts{Cuts::both, (graph[id].uses & side) != 0 ? 0 : Cuts::both};
  };
  for (const ir::Id id : graph.post_order(std::array{root})) {
    const ir::Node& node = graph[id];
    if (!is_of_pairs(node)) continue;
    Cuts& mine = cuts[ir::index_of(id)];
    if (node.op == ir::Op::And) {
      const Cuts first = cuts[ir::index_of(node.args[0])], second = cuts[ir::index_of(node.args[1])];
      mine = {std::min(first.usual + second.usual, Cuts::both), std::min(first.fewest + second.fewest, Cuts::both)};
    } else if (node.op == ir::Op::Or) {
      const Cuts first = as_alternative(node.args[0]), second = as_alternative(node.args[1]);
      mine = {std::min(first.usual, second.usual), std::min(first.fewest, second.fewest)};
    } else {
      const bool is_band = (node.op == ir::Op::Lt || node.op == ir::Op::Le) && graph[node.args[0]].op == ir::Op::Abs;
      mine.usual = mine.fewest = node.op == ir::Op::Eq || is_band ? Cuts::both : 1;
    }
  }
  return cuts[ir::index_of(root)];
}

/// Nothing if it is long, or reads anything else.
std::optional<std::vector<std::size_t>> int_scalars_of(const ir::Graph& graph, ir::Id root) {
  constexpr std::size_t most_nodes = 100;
  const std::vector<ir::Id> nodes = graph.post_order(std::array{root});
  std::vector<std::size_t> scalars;
  for (const ir::Id id : nodes) {
    const ir::Node& node = graph[id];
    if (!ir::reads_parameter(node.op) && !ir::reads_table(node.op)) continue;
    if (node.op != ir::Op::Scalar || node.type != ir::Type::Int) return std::nullopt;
    scalars.push_back(static_cast<std::size_t>(node.imm));
  }
  return nodes.size() <= most_nodes ? std::optional(scalars) : std::nullopt;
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
  const Cuts of_rows = cuts_of(graph, mask.value, ir::uses_q);
  MaskForm form{.relates_positions = is_of_pairs(graph[mask.value]),
                .has_short_rows = of_rows.usual == Cuts::both,
                .has_global_keys = cuts_of(graph, mask.value, ir::uses_kv).spares_some(),
                .has_global_queries = of_rows.spares_some()};
  for (const ir::Id id : graph.post_order(std::array{mask.value})) {
    const ir::Node& node = graph[id];
    form.has_alternatives |= node.op == ir::Op::Or && is_of_pairs(node);
    if ((node.op != ir::Op::Load && node.op != ir::Op::In) || !is_of_pairs(node)) continue;
    form.layout_queries = std::min(queries[ir::index_of(id)], form.has_layout ? form.layout_queries : every_position);
    form.layout_keys = std::min(keys[ir::index_of(id)], form.has_layout ? form.layout_keys : every_position);
    form.has_layout = true;
  }
  const auto scalars = form.relates_positions ? int_scalars_of(graph, mask.value) : std::nullopt;
  if (scalars && scalars->empty()) {
    form.window_keys = window_keys_of(graph, mask.value, std::vector<const Value*>(graph.parameters().size()));
  } else if (scalars && form.has_short_rows) {
    form.window_scalars = *scalars;
  }
  return form;
}

std::int64_t window_keys_of(const ir::Graph& graph, ir::Id mask, std::span<const Value* const> arguments) {
  constexpr std::int64_t length = 1 << 24, farthest = 1 << 20, queries = 3;
  ir::Interpreter interpreter(graph, mask, arguments);
  const auto keeps = [&](std::int64_t q, std::int64_t kv) {
    return interpreter.run({.q = q, .kv = kv, .q_len = length, .kv_len = length}).integer != 0;
  };
  std::int64_t keys = 0;
  for (std::int64_t i = 1; i <= queries; ++i) {
    const std::int64_t q = length / 2 + i * 123457;
    for (const std::int64_t side : {-1, 1}) {
      std::int64_t distance = farthest;
      while (distance > 0 && !keeps(q, q + side * distance)) distance -= 1 + distance / 16;
      if (distance > farthest / 2) return 0;
      keys += distance;
    }
  }
  return keys / queries;
}

}  // namespace maskl::schedule
