// Applies rules to the nodes of a graph.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>

#include "compiler/ir/graph.hpp"
#include "compiler/passes/ranges.hpp"
#include "compiler/passes/rules/pattern.hpp"

namespace maskl::passes::rules {

/// The rules whose pattern has this operator outermost, in the order in which they are tried.
std::span<const Rule* const> rules_for(ir::Op op);

/// Whether an expression, written out as a tree, has at most `limit` nodes. Only nodes that `opens` are looked into.
bool tree_fits(const ir::Graph& graph, ir::Id root, std::size_t limit, bool (*opens)(ir::Op));

class Matcher {
 public:
  using Bindings = std::array<std::optional<ir::Id>, slots>;

  explicit Matcher(ir::Graph& graph) : graph_(graph), ranges_(graph) {}

  /// What the rule makes of its outermost operator on these operands, if it applies.
  std::optional<ir::Id> apply(const Rule& rule, std::span<const ir::Id> operands);

  /// The constant that a node equals, if its operands are constants or its range is one value.
  std::optional<ir::Id> fold(ir::Id id);

  /// The pattern with its slots filled, and nothing folded.
  ir::Id build(const Pattern& pattern, const Bindings& bindings);

 private:
  /// One way of matching: bit i of `swaps`, from the top, reverses the i-th commutative operator.
  struct Attempt {
    const Symbol* next;
    unsigned swaps;
    int swaps_used = 0;
    Bindings bindings{};
  };

  bool match(Attempt& attempt, ir::Id id) const;
  bool match_operands(Attempt& attempt, ir::Op op, std::span<const ir::Id> operands) const;
  ir::Id build(const Symbol*& next, const Bindings& bindings, bool folding);
  bool passes(Test test, const Symbol*& next, const Bindings& bindings);

  ir::Graph& graph_;
  Ranges ranges_;
};

}  // namespace maskl::passes::rules
