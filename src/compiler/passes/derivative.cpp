#include "compiler/passes/derivative.hpp"

#include <algorithm>
#include <numbers>
#include <unordered_map>

#include "compiler/passes/dependence.hpp"
#include "core/fail.hpp"

namespace maskl::passes {
namespace {

using ir::Op;

Expr product(Expr x, Expr y) {
  const Expr one = x.like(1);
  if (x.same(one)) return y;
  return y.same(one) ? x : x * y;
}

Expr converted(Expr x, ir::Type type) {
  if (x.type() == type) return x;
  if (x.op() == Op::Const) return x.builder()[x.builder().graph().constant(type, ir::datum_of(x.node()))];
  if (x.op() == Op::ToDouble && x.operand(0).type() == type) return x.operand(0);
  return apply(type == ir::Type::Float ? Op::ToFloat : Op::ToDouble, x);
}

/// The derivative of the score by one of its nodes: `live ? uniform * varying : 0`. The condition is applied last,
/// so no zero ever meets an infinite slope. Factors that are the same for every pair gather apart, where they fold,
/// cancel (as a soft cap's two do) or leave the loop. The factors have the node's type.
struct Adjoint {
  Expr live;
  Expr uniform;
  Expr varying;

  Adjoint times(Expr factor) const {
    if (is_uniform(factor)) return {live, product(uniform, factor), varying};
    return {live, uniform, product(varying, factor)};
  }
  Adjoint times(double factor) const { return times(uniform.like(factor)); }

  Adjoint over(Expr divisor) const {
    if (!is_uniform(divisor)) return {live, uniform, apply(Op::Div, varying, divisor)};
    return {live, uniform.same(divisor) ? uniform.like(1) : apply(Op::Div, uniform, divisor), varying};
  }

  Adjoint only_if(Expr condition) const { return {live && condition, uniform, varying}; }

  Expr while_live() const { return product(varying, uniform); }
  Expr value() const { return select(live, while_live(), uniform.like(0)); }

  Adjoint as(ir::Type type) const {
    // The factors of a Double may lie outside a Float's range though their product does not.
    const bool gathers = varying.type() > type && varying.op() != Op::ToDouble && varying.op() != Op::Const;
    if (gathers) return {live, converted(uniform.like(1), type), converted(while_live(), type)};
    return {live, converted(uniform, type), converted(varying, type)};
  }

  Adjoint plus(const Adjoint& other) const {
    const Expr sum = live.same(other.live) ? while_live() + other.while_live() : value() + other.value();
    const Expr one = uniform.like(1);
    return Adjoint{live || other.live, one, one}.times(sum);
  }
};

/// At a tie the greater takes the gradient: a constant yields to a scalar parameter, and that to anything else.
int standing_of(Expr x) {
  if (x.op() == Op::Const) return 0;
  return x.uses() == 0 ? 1 : 2;
}

Adjoint through_extreme(const Adjoint& above, Op op, Expr x, Expr other) {
  const Expr lesser = op == Op::Min ? x : other;
  const Expr greater = op == Op::Min ? other : x;
  if (standing_of(x) < standing_of(other)) return above.only_if(lesser < greater);
  const Adjoint chosen = above.only_if(lesser <= greater);
  if (standing_of(x) > standing_of(other)) return chosen;
  return chosen.times(select(equal(x, other), x.like(0.5), x.like(1)));
}

Adjoint through_power(const Adjoint& above, Expr power, bool to_base) {
  const Expr base = power.operand(0);
  const Expr exponent = power.operand(1);
  const Expr zero = power.like(0);
  if (!to_base) return above.only_if(!(equal(base, zero) && zero <= exponent)).times(power * apply(Op::Log, base));
  const Expr lowered = apply(Op::Pow, base, exponent - power.like(1));
  return above.only_if(!equal(exponent, zero)).times(exponent).times(lowered);
}

/// What `result`, whose adjoint is `above`, hands to one of its real operands. Nothing if it is a step function.
std::optional<Adjoint> through(const Adjoint& above, Expr result, std::size_t index) {
  const Expr x = result.operand(index);
  const Expr one = result.like(1);
  switch (result.op()) {
    case Op::Neg: return above.times(-1);
    case Op::Abs: return above.times(apply(Op::Sign, x));
    case Op::Add: return above;
    case Op::Sub: return index == 0 ? above : above.times(-1);
    case Op::Mul: return above.times(result.operand(1 - index));
    case Op::Div: return index == 0 ? above.over(result.operand(1)) : above.times(-1).over(x).times(result);
    case Op::Min:
    case Op::Max: return through_extreme(above, result.op(), x, result.operand(1 - index));
    case Op::Pow: return through_power(above, result, index == 0);
    case Op::Exp: return above.times(result);
    case Op::Exp2: return above.times(std::numbers::ln2).times(result);
    case Op::Expm1: return above.times(apply(Op::Exp, x));
    case Op::Log: return above.over(x);
    case Op::Log2: return above.times(std::numbers::log2e).over(x);
    case Op::Log1p: return above.over(x + one);
    case Op::Sqrt: return above.times(0.5).over(result);
    case Op::Rsqrt: return above.times(-0.5).times(result * result * result);
    case Op::Tanh: return above.times(one - result * result);
    case Op::Sigmoid: return above.times(result * (one - result));
    case Op::Erf: return above.times(2 * std::numbers::inv_sqrtpi).times(apply(Op::Exp, -(x * x)));
    case Op::Sin: return above.times(apply(Op::Cos, x));
    case Op::Cos: return above.times(-1).times(apply(Op::Sin, x));
    case Op::Tan: return above.times(one + result * result);
    case Op::Atan: return above.over(one + x * x);
    case Op::Fmod:
      return index == 0 ? above : above.times(apply(Op::Round, apply(Op::Div, result - result.operand(0), x)));
    case Op::Bf16:
    case Op::F16: return above;
    case Op::WithGradient: return index == 1 ? std::optional(above) : std::nullopt;
    case Op::ToFloat:
    case Op::ToDouble: return above.as(x.type());
    case Op::Select: return above.only_if(index == 1 ? result.operand(0) : !result.operand(0));
    case Op::Sign:
    case Op::Floor:
    case Op::Ceil:
    case Op::Round: return std::nullopt;
    case MASKL_READ_OPS:
    case MASKL_INT_OPS:
    case MASKL_COMPARISON_OPS:
    case MASKL_LOGIC_OPS:
    case Op::ToInt: break;
  }
  fail(ErrorCode::internal, "'{}' does not give a real from reals", name_of(result.op()));
}

}  // namespace

Derivatives differentiate(Expr score, const ParameterSet& wanted) {
  Builder& builder = score.builder();
  const Expr one = builder.real(1);
  Derivatives result{.by_score = builder.real(0).id()};
  std::unordered_map<ir::Id, Adjoint> adjoints{{score.id(), {builder.boolean(true), one, one}}};

  std::vector<Expr> order = post_order(score);
  std::ranges::reverse(order);
  for (const Expr x : order) {
    const auto found = adjoints.find(x.id());
    if (found == adjoints.end()) continue;
    const Adjoint above = found->second;
    if (x.op() == Op::Var) result.by_score = above.value().id();
    if (ir::reads_parameter(x.op()) && wanted[static_cast<std::size_t>(x.imm())]) {
      if (result.by_read.size() == max_differentiated_reads) {
        fail(ErrorCode::limit, "the score reads parameters that want gradients in more than the limit of {} places",
             max_differentiated_reads);
      }
      result.by_read.push_back({x.id(), above.as(ir::Type::Float).value().id()});
    }
    for (std::size_t i = 0; i < x.node().args.size(); ++i) {
      if (!is_real(x.operand(i).type()) || x.operand(i).op() == Op::Const) continue;
      const std::optional<Adjoint> share = through(above, x, i);
      if (!share) continue;
      const auto [entry, is_first] = adjoints.emplace(x.operand(i).id(), *share);
      if (!is_first) entry->second = entry->second.plus(*share);
    }
  }
  return result;
}

}  // namespace maskl::passes
