// Intervals through Float arithmetic. Rounding keeps order, so the ends need no slack; what needs care is NaN.
#include <cmath>
#include <limits>

#include "compiler/passes/prover/interval.hpp"

namespace maskl::passes {
namespace {

using ir::Op;

Interval known_if(Expr condition, const Interval& x) { return {x.low, x.high, x.known && condition}; }

/// An infinity can make a NaN between two ends that are not NaN, as in inf * 0.
Interval finite(const Interval& x) {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  Builder& builder = x.low.builder();
  return known_if(x.low > builder.real(-infinity) && x.high < builder.real(infinity), x);
}

std::optional<Interval> power(const Interval& base, Expr exponent) {
  // With a tiny exponent, neighbouring results are too close for the rounding of pow to keep their order.
  constexpr float least_exponent = 1.0F / 64;
  if (exponent.op() != Op::Const) return std::nullopt;
  const float value = ir::float_of(exponent.node());
  if (!std::isfinite(value) || value < least_exponent) return std::nullopt;

  const Interval x = std::fmod(value, 2.0F) == 0 ? magnitude(base) : base;
  const Expr rises = std::trunc(value) == value ? x.known : x.known && x.low >= exponent.builder().real(0);
  return between(apply(Op::Pow, x.low, exponent), apply(Op::Pow, x.high, exponent), rises);
}

}  // namespace

std::optional<Interval> bound_float_operator(Expr x, std::span<const Interval> operands) {
  const Interval& first = operands.front();
  const Interval& last = operands.back();
  const Expr zero = x.builder().real(0);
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
    // The first four are NaN only below some point, which makes the low end NaN too.
    case Op::Sqrt:
    case Op::Log:
    case Op::Log2:
    case Op::Log1p:
    case Op::Exp:
    case Op::Exp2:
    case Op::Tanh:
    case Op::Sigmoid:
    case Op::Erf:
    case Op::Floor:
    case Op::Ceil:
    case Op::Round: return rising(x.op(), first);
    default: return std::nullopt;
  }
}

}  // namespace maskl::passes
