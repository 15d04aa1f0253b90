#include "compiler/passes/rules/matcher.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <utility>
#include <vector>

namespace maskl::passes::rules {
namespace {

using ir::Id;
using ir::Op;
using ir::Type;
using Kind = Symbol::Kind;

/// A pattern has at most this many commutative operators.
constexpr int max_swaps = 8;
constexpr std::size_t small_condition = 63;

bool has_type(const ir::Node& node, const Symbol& symbol) {
  return is_real(symbol.type) ? is_real(node.type) : node.type == symbol.type;
}

bool is_literal(const ir::Node& node, const Symbol& literal) {
  if (node.op != Op::Const) return false;
  if (!is_real(node.type)) return node.imm == literal.value;
  const double value = std::bit_cast<float>(literal.value);
  return std::bit_cast<std::uint64_t>(ir::real_of(node)) == std::bit_cast<std::uint64_t>(value);
}

bool is_power_of_two(const ir::Node& node) {
  if (node.op != Op::Const) return false;
  if (!is_real(node.type)) return node.imm > 0 && std::has_single_bit(static_cast<std::uint64_t>(node.imm));
  const double value = ir::real_of(node);
  int exponent = 0;
  return std::frexp(value, &exponent) == 0.5 && std::isnormal(static_cast<float>(1 / value));
}

}  // namespace

std::span<const Rule* const> rules_for(Op op) {
  static const auto by_operator = [] {
    std::array<std::vector<const Rule*>, static_cast<std::size_t>(Op::AllIn) + 1> lists;
    for (const std::span<const Rule> table : {int_rules(), float_rules(), comparison_rules(), logic_rules()}) {
      for (const Rule& each : table) lists[static_cast<std::size_t>(each.before.symbols().front().op)].push_back(&each);
    }
    return lists;
  }();
  return by_operator[static_cast<std::size_t>(op)];
}

bool tree_fits(const ir::Graph& graph, Id root, std::size_t limit, bool (*opens)(Op)) {
  std::vector<Id> found{root};
  for (std::size_t i = 0; i < found.size() && found.size() <= limit; ++i) {
    const ir::Node& node = graph[found[i]];
    if (opens(node.op)) found.insert(found.end(), node.args.begin(), node.args.end());
  }
  return found.size() <= limit;
}

std::optional<Id> Matcher::apply(const Rule& rule, std::span<const Id> operands) {
  const Symbol* const head = rule.before.symbols().data();
  for (unsigned swaps = 0; swaps < 1U << max_swaps;) {
    Attempt attempt{head + 1, swaps};
    if (match_operands(attempt, head->op, operands)) {
      const Symbol* condition = rule.condition.symbols().data();
      if (ranges_[build(condition, attempt.bindings, true)].low == 1) return build(rule.after, attempt.bindings);
    }
    // Swapping operators that the attempt never reached would change nothing.
    swaps += 1U << (max_swaps - attempt.swaps_used);
  }
  return std::nullopt;
}

bool Matcher::match_operands(Attempt& attempt, Op op, std::span<const Id> operands) const {
  if (ir::info_of(op).commutes && ((attempt.swaps >> (max_swaps - ++attempt.swaps_used)) & 1) != 0) {
    return match(attempt, operands[1]) && match(attempt, operands[0]);
  }
  return std::ranges::all_of(operands, [&](Id operand) { return match(attempt, operand); });
}

bool Matcher::match(Attempt& attempt, Id id) const {
  const Symbol& symbol = *attempt.next++;
  const ir::Node& node = graph_[id];
  if (symbol.kind == Kind::Operator) return node.op == symbol.op && match_operands(attempt, node.op, node.args);
  if (symbol.kind != Kind::Anything && !has_type(node, symbol)) return false;
  if (symbol.kind == Kind::Literal) return is_literal(node, symbol);
  if (symbol.kind == Kind::Var) return node.op == Op::Var && node.imm == symbol.value;
  if (symbol.kind == Kind::Constant && node.op != Op::Const) return false;
  std::optional<Id>& bound = attempt.bindings[symbol.value];
  if (!bound) bound = id;
  return bound == id;
}

std::optional<Id> Matcher::fold(Id id) {
  const ir::Node& node = graph_[id];
  if (node.op == Op::Const) return std::nullopt;
  const auto is_constant = [&](Id arg) { return graph_[arg].op == Op::Const; };
  if (ir::info_of(node.op).arity > 0 && std::ranges::all_of(node.args, is_constant)) {
    const ir::Node& first = graph_[node.args.front()];
    const ir::Node& last = graph_[node.args.back()];
    return graph_.constant(node.type, ir::apply(node.op, first.type, ir::datum_of(first), ir::datum_of(last)));
  }
  const Range range = ranges_[id];
  return range.is_point() ? std::optional(graph_.constant(node.type, {range.low})) : std::nullopt;
}

Id Matcher::build(const Pattern& pattern, const Bindings& bindings) {
  const Symbol* next = pattern.symbols().data();
  return build(next, bindings, false);
}

Id Matcher::build(const Symbol*& next, const Bindings& bindings, bool folding) {
  const Symbol& symbol = *next++;
  switch (symbol.kind) {
    case Kind::Literal: {
      const std::optional<Id> real = bindings[f.symbols().front().value];
      const Type type = is_real(symbol.type) && real ? graph_[*real].type : symbol.type;
      return graph_.constant(type, {symbol.value, std::bit_cast<float>(symbol.value)});
    }
    case Kind::Var: return graph_.var(static_cast<ir::Var>(symbol.value));
    case Kind::Test: return graph_.boolean(passes(static_cast<Test>(symbol.value), next, bindings));
    case Kind::Operator: break;
    default: return *bindings[symbol.value];
  }
  std::vector<Id> operands(symbol.operands);
  for (Id& operand : operands) operand = build(next, bindings, folding);
  const Id made = graph_.make(symbol.op, std::move(operands));
  return folding ? fold(made).value_or(made) : made;
}

bool Matcher::passes(Test test, const Symbol*& next, const Bindings& bindings) {
  if (test == Test::NoWrap) {
    const Op op = next++->op;
    const Range left = ranges_[build(next, bindings, true)];
    const Range right = ranges_[build(next, bindings, true)];
    return range_without_wrapping(op, left, right).has_value();
  }
  const Id id = build(next, bindings, true);
  if (test == Test::Fits32Bits) return ranges_[id].fits_32_bits();
  if (test == Test::PowerOfTwo) return is_power_of_two(graph_[id]);
  return tree_fits(graph_, id, small_condition, [](Op op) { return op == Op::And || op == Op::Or; });
}

}  // namespace maskl::passes::rules
