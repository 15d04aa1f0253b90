#include "compiler/passes/prover/guards.hpp"

#include <algorithm>
#include <cstddef>

#include "compiler/passes/dependence.hpp"

namespace maskl::passes {
namespace {

using ir::Op;

/// One-sided Bools that are all true.
using Facts = std::vector<Expr>;
constexpr std::size_t max_facts = 4;

bool holds(const Facts& facts, Expr fact) {
  return std::ranges::any_of(facts, [&](Expr known) { return known.same(fact); });
}

Facts both(Facts facts, const Facts& more) {
  for (const Expr fact : more) {
    if (facts.size() < max_facts && !holds(facts, fact)) facts.push_back(fact);
  }
  return facts;
}

/// What follows from a Bool's value.
struct Implied {
  Facts if_true, if_false;
};
using Implications = std::unordered_map<ir::Id, Implied>;

Implied implied_by(Expr x, Implications& known) {
  if (side_of(x)) return {{x}, {!x}};
  if (x.op() != Op::Not && x.op() != Op::And && x.op() != Op::Or) return {};
  const Implied& first = known[x.operand(0).id()];
  if (x.op() == Op::Not) return {first.if_false, first.if_true};
  const Implied& second = known[x.operand(1).id()];
  if (x.op() == Op::And) return {both(first.if_true, second.if_true), {}};
  return {{}, both(first.if_false, second.if_false)};
}

/// What the other operands must imply for this one to affect x.
Facts needed_for_operand(Expr x, std::size_t index, Implications& known) {
  switch (x.op()) {
    case Op::And: return known[x.operand(1 - index).id()].if_true;
    case Op::Or: return known[x.operand(1 - index).id()].if_false;
    case Op::Select: {
      if (index == 0) return {};
      const Implied& condition = known[x.operand(0).id()];
      return index == 1 ? condition.if_true : condition.if_false;
    }
    default: return {};
  }
}

}  // namespace

Guards::Guards(std::span<const Expr> nodes) {
  Implications implications;
  for (const Expr x : nodes) {
    if (x.type() == ir::Type::Bool) implications[x.id()] = implied_by(x, implications);
  }
  for (std::size_t at = nodes.size(); at-- > 0;) {
    const Expr x = nodes[at];
    const Facts own = guards_[x.id()];
    for (std::size_t i = 0; i < x.node().args.size(); ++i) {
      const Facts facts = side_of(x) ? Facts{} : both(needed_for_operand(x, i, implications), own);
      // A node with several users keeps the guards that they all give it.
      const auto [entry, is_first_user] = guards_.emplace(x.operand(i).id(), facts);
      if (!is_first_user) std::erase_if(entry->second, [&](Expr fact) { return !holds(facts, fact); });
    }
  }
}

Expr Guards::of(Expr x, Side side) const {
  Expr all = x.builder().boolean(true);
  for (const Expr fact : guards_.at(x.id())) {
    if (side_of(fact) == side) all = all && fact;
  }
  return all;
}

}  // namespace maskl::passes
