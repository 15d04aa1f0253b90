// Intervals through real arithmetic. Rounding keeps order, so the ends need no slack; what needs care is NaN.
#include <cmath>
#include <limits>

#include "compiler/passes/prover/interval.hpp"

namespace maskl::passes {
namespace {

using ir::Op;

Interval known_if(Expr condition, const Interval& x) { return {x.low, x.high, x.known && condition}; }

/// An infinity can make a NaN between two ends that are not NaN, as in inf * 0.
Interval finite(const Interval& x) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  return known_if(x.low > x.low.like(-infinity) && x.high < x.low.like(infinity), x);
}

/// A library's functions err by a few units in a Double's last place, which could break their order.
Interval with_slack(const Interval& x) {
  if (x.low.type() != ir::Type::Double) return x;
  const Expr less = x.low.like(1 - 0x1p-48);
  const Expr more = x.low.like(1 + 0x1p-48);
  return {min(x.low * less, x.low * more), max(x.high * less, x.high * more), x.known};
}

Interval remainder(const Interval& x, const Interval& y) {
  const Interval size = magnitude(y);
  return between(-size.high, size.high, finite(x).known && size.known && size.low > size.low.like(0));
}

std::optional<Interval> power(const Interval& base, Expr exponent) {
  // With a tiny exponent, neighbouring results are too close for the rounding of pow to keep their order.
  constexpr double least_exponent = 1.0 / 64;
  if (exponent.op() != Op::Const) return std::nullopt;
  const double value = ir::real_of(exponent.node());
  if (!std::isfinite(value) || value < least_exponent) return std::nullopt;

  const Interval x = std::fmod(value, 2.0) == 0 ? magnitude(base) : base;
  const Expr rises = std::trunc(value) == value ? x.known : x.known && x.low >= exponent.like(0);
  return with_slack(between(apply(Op::Pow, x.low, exponent), apply(Op::Pow, x.high, exponent), rises));
}

}  // namespace

std::optional<Interval> bound_float_operator(Expr x, std::span<const Interval> operands) {
  const Interval& first = operands.front();
  const Interval& last = operands.back();
  const Expr zero = x.like(0);
  switch (x.op()) {
    case Op::Neg: return Interval{-first.high, -first.low, first.known};
    case Op::Abs: return magnitude(first);
    case Op::Add:
    case Op::Sub: return sum(x.op(), finite(first), finite(last));
    case Op::Mul:
      if (x.operand(0).same(x.operand(1))) return over_corners(Op::Mul, magnitude(first), magnitude(first));
      return over_corners(Op::Mul, finite(first), finite(last));
    case Op::Div: return over_corners(Op::Div, finite(first), known_if(last.low > zero || last.high < zero, last));
    case Op::Pow: return power(first, x.operand(1));
    case Op::Rsqrt:
      return between(apply(Op::Rsqrt, first.high), apply(Op::Rsqrt, first.low), first.known && first.low > zero);
    case Op::Fmod: return remainder(first, last);
    case Op::WithGradient: return first;
    // The logarithms and the root are NaN only below some point, which makes the low end NaN too.
    case Op::Log:
    case Op::Log2:
    case Op::Log1p:
    case Op::Exp:
    case Op::Exp2:
    case Op::Expm1:
    case Op::Tanh:
    case Op::Sigmoid:
    case Op::Erf:
    case Op::Atan: return with_slack(rising(x.op(), first));
    case Op::Sqrt:
    case Op::Sign:
    case Op::Floor:
    case Op::Ceil:
    case Op::Round:
    case Op::Bf16:
    case Op::F16: return rising(x.op(), first);
    case Op::Sin:
    case Op::Cos:
    case Op::Tan:
    // bound_operator takes the rest itself, or they are not on reals.
    case Op::Min:
    case Op::Max:
    case Op::Select:
    case MASKL_READ_OPS:
    case MASKL_INT_OPS:
    case MASKL_COMPARISON_OPS:
    case MASKL_LOGIC_OPS:
    case MASKL_CONVERSION_OPS: break;
  }
  return std::nullopt;
}

}  // namespace maskl::passes
