#include "compiler/passes/narrow.hpp"

#include <algorithm>

#include "compiler/passes/dependence.hpp"

namespace maskl::passes {
namespace {

using ir::Op;

bool is_worth_clamping(Expr wide, Expr other) {
  return wide.type() == ir::Type::Int && !wide.range().fits_32_bits() &&
         (wide.uses() & (ir::uses_kv | ir::uses_score)) == 0 && other.range().fits_32_bits() &&
         (other.uses() & ir::uses_kv) != 0;
}

/// `wide` can be moved to just outside the range of `other`. Only the value below that range is used, because q - kv
/// can reach the greatest 32-bit int but not the least.
Expr narrow_comparison(Expr comparison, bool wide_on_left) {
  const Expr wide = comparison.operand(wide_on_left ? 0 : 1);
  const Expr other = comparison.operand(wide_on_left ? 1 : 0);
  const Range inside = other.range();
  const Range with_below{inside.low - 1, inside.high};
  if (!with_below.fits_32_bits()) return comparison;

  const Op op = comparison.op();
  if (op == Op::Eq || op == Op::Ne) {
    const Expr below = wide.builder().integer(with_below.low);
    return apply(op, other, select(wide <= inside.high, clamp(wide, with_below), below));
  }
  // Each order becomes `other <= limit` or its opposite, `limit < other`.
  const bool equal_goes_above = (op == Op::Lt) != wide_on_left;
  const Expr limit = equal_goes_above ? clamp(wide, {inside.low, inside.high + 1}) - 1 : clamp(wide, with_below);
  return wide_on_left ? limit < other : other <= limit;
}

/// Every divisor larger than the dividend gives the same quotient.
Expr narrow_division(Expr division) {
  const Range dividend = division.operand(0).range();
  const std::int64_t beyond = std::max(-dividend.low, dividend.high) + 1;
  const Range divisors{-beyond, beyond};
  if (!divisors.fits_32_bits()) return division;
  return apply(Op::FloorDiv, division.operand(0), clamp(division.operand(1), divisors));
}

}  // namespace

Expr narrow(Expr root) {
  return rewrite(root, [](Expr, Expr x) {
    switch (x.op()) {
      case Op::Lt:
      case Op::Le:
      case Op::Eq:
      case Op::Ne:
        if (is_worth_clamping(x.operand(0), x.operand(1))) return narrow_comparison(x, true);
        return is_worth_clamping(x.operand(1), x.operand(0)) ? narrow_comparison(x, false) : x;
      case Op::FloorDiv: return is_worth_clamping(x.operand(1), x.operand(0)) ? narrow_division(x) : x;
      default: return x;
    }
  });
}

}  // namespace maskl::passes
