#include "compiler/schedule/groups.hpp"

#include "abi/ordering.h"
#include "compiler/passes/dependence.hpp"

namespace maskl::schedule {
namespace {

using ir::Op;
using passes::Expr;

/// The query's and the key's, if the condition says that they are equal.
std::optional<std::array<Expr, 2>> ids_in(Expr condition) {
  if (condition.op() != Op::Eq) return std::nullopt;
  for (const Expr x : condition.operands()) {
    const Expr other = condition.operand(x.same(condition.operand(0)) ? 1 : 0);
    if (x.type() != ir::Type::Int || other.range() != ir::Range{0, 0}) continue;
    const Expr difference = x.op() == Op::Abs ? x.operand(0) : x;
    if (difference.op() != Op::Sub && difference.op() != Op::BitXor) return std::nullopt;
    condition = difference;
    break;
  }
  const Expr x = condition.operand(0), y = condition.operand(1);
  if (!side_of(x) || !side_of(y) || side_of(x) == side_of(y)) return std::nullopt;
  return side_of(x) == passes::Side::Query ? std::array{x, y} : std::array{y, x};
}

Expr scrambled(Expr x) { return x * static_cast<std::int64_t>(ir::mix_increment); }

/// Small ids are their own labels, and so keep their order. Ids that share a label only cost time.
Expr label_of(Expr id) {
  const Expr high = apply(Op::Shr, id, abi::group_label_bits);
  return (id + apply(Op::Shr, scrambled(high), 64 - abi::group_label_bits)) & ((1 << abi::group_label_bits) - 1);
}

}  // namespace

bool find_groups(OrderForm& form) {
  passes::Builder builder(form.simple.graph);
  const Expr mask = builder[form.simple.mask];
  const passes::TokenCosts costs({mask});
  std::optional<std::array<Expr, 2>> joined;
  for (const Expr condition : terms_of(mask, Op::And)) {
    std::optional<std::array<Expr, 2>> ids = ids_in(condition);
    if (!ids || (!costs[(*ids)[0]].unordered && !costs[(*ids)[1]].unordered)) continue;
    for (std::size_t side = 0; side < ids->size(); ++side) {
      Expr& id = (*ids)[side];
      if (id.type() != ir::Type::Int) id = apply(Op::ToInt, id);
      if (joined) id = scrambled((*joined)[side]) + id;
    }
    joined = ids;
  }
  if (joined) form.labels = {{label_of((*joined)[0]).id(), label_of((*joined)[1]).id()}};
  return joined.has_value();
}

}  // namespace maskl::schedule
