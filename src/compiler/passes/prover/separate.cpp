#include "compiler/passes/prover/separate.hpp"

#include <unordered_map>

#include "compiler/passes/dependence.hpp"

namespace maskl::passes {
namespace {

using ir::Op;

/// An Int as a sum. Wrapping arithmetic is a ring, so terms can be regrouped freely.
struct Terms {
  Expr query, key, rest;

  Expr total() const { return query + key + rest; }
};

Terms combine(Op op, const Terms& x, const Terms& y) {
  return {apply(op, x.query, y.query), apply(op, x.key, y.key), apply(op, x.rest, y.rest)};
}

bool share_a_side(const Terms& x, const Terms& y) {
  return (!is_uniform(x.query) && !is_uniform(y.query)) || (!is_uniform(x.key) && !is_uniform(y.key));
}

/// A one-sided operand of a comparison, moved to just outside the other's range so that their difference cannot wrap.
Expr brought_near(Expr x, Expr other) {
  const Range inside = other.range();
  if (!side_of(x) || inside.low == ir::least_int || inside.high == ir::greatest_int) return x;
  return clamp(x, {inside.low - 1, inside.high + 1});
}

class Separator {
 public:
  Expr visit(Expr x) {
    if ((x.uses() & uses_pair) != uses_pair || x.operand(0).type() != ir::Type::Int) return x;
    switch (x.op()) {
      case Op::Add:
      case Op::Sub: return regroup_sum(x);
      case Op::Neg: return scale(x, x.operand(0), x.builder().integer(-1));
      case Op::Mul:
        if (is_uniform(x.operand(0))) return scale(x, x.operand(1), x.operand(0));
        return is_uniform(x.operand(1)) ? scale(x, x.operand(0), x.operand(1)) : x;
      case Op::Lt:
      case Op::Le:
      case Op::Eq:
      case Op::Ne: return regroup_comparison(x);
      default: return x;
    }
  }

 private:
  Terms terms_of(Expr x) const {
    if (const auto found = terms_.find(x.id()); found != terms_.end()) return found->second;
    const Expr zero = x.builder().integer(0);
    const std::optional<Side> side = side_of(x);
    return {side == Side::Query ? x : zero, side == Side::Key ? x : zero, side ? zero : x};
  }

  Expr scale(Expr product, Expr x, Expr factor) {
    terms_.emplace(product.id(), combine(Op::Mul, terms_of(x), {factor, factor, factor}));
    return product;
  }

  Expr regroup_sum(Expr x) {
    const Terms left = terms_of(x.operand(0));
    const Terms right = terms_of(x.operand(1));
    const Terms terms = combine(x.op(), left, right);
    const Expr result = share_a_side(left, right) ? terms.total() : x;
    terms_.emplace(result.id(), terms);
    return result;
  }

  Expr regroup_comparison(Expr x) const {
    Expr left = x.operand(0);
    Expr right = x.operand(1);
    const auto can_wrap = [&] { return !range_without_wrapping(Op::Sub, left.range(), right.range()); };
    if (!share_a_side(terms_of(left), terms_of(right))) return x;
    if (can_wrap()) left = brought_near(left, right);
    if (can_wrap()) right = brought_near(right, left);
    return can_wrap() ? x : apply(x.op(), combine(Op::Sub, terms_of(left), terms_of(right)).total(), 0);
  }

  std::unordered_map<ir::Id, Terms> terms_;
};

}  // namespace

Expr separate(Expr root) {
  Separator separator;
  return rewrite(root, [&](Expr, Expr x) { return separator.visit(x); });
}

}  // namespace maskl::passes
