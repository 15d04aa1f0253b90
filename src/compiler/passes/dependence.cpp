#include "compiler/passes/dependence.hpp"

#include <algorithm>

namespace maskl::passes {
namespace {

using ir::Op;

constexpr int load_steps = 4;
constexpr int high_steps = 12;

int steps_of(Expr x) {
  switch (x.op()) {
    case Op::Var: return 0;
    case Op::Load: return load_steps;
    case Op::FloorDiv:
    case Op::Mod: return x.operand(1).op() == Op::Const ? 4 : high_steps;
    case Op::Mix:
    case Op::Fmod: return high_steps;
    default: return info_of(x.op()).is_costly() ? high_steps : 1;
  }
}

}  // namespace

std::optional<Side> side_of(Expr x) {
  switch (x.uses() & (uses_pair | ir::uses_score)) {
    case ir::uses_q: return Side::Query;
    case ir::uses_kv: return Side::Key;
    default: return std::nullopt;
  }
}

bool TokenCost::is_high() const { return searches || steps >= high_steps; }

TokenCosts::TokenCosts(const std::vector<Expr>& roots) {
  for (const Expr x : post_order(roots)) {
    if (!side_of(x)) continue;
    const Op op = x.op();
    const bool searches = op == Op::Count || op == Op::Prefix || op == Op::Segment || op == Op::In;
    TokenCost cost{steps_of(x), searches || op == Op::Load, searches, op == Op::Load || op == Op::Mix};
    for (const Expr operand : x.operands()) {
      const TokenCost part = (*this)[operand];
      // A load whose address comes from another load waits for it.
      const int waiting = op == Op::Load && part.reads_memory ? load_steps : 0;
      cost.steps = std::min(cost.steps + part.steps + waiting, high_steps);
      cost.reads_memory |= part.reads_memory;
      cost.searches |= part.searches;
      cost.unordered |= part.unordered;
    }
    costs_.emplace(x.id(), cost);
  }
}

TokenCost TokenCosts::operator[](Expr x) const {
  const auto found = costs_.find(x.id());
  return found == costs_.end() ? TokenCost{} : found->second;
}

}  // namespace maskl::passes
