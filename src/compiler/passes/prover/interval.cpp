// The rules that Bools, Ints and reals share, and those for reads.
#include "compiler/passes/prover/interval.hpp"

#include <limits>
#include <vector>

namespace maskl::passes {
namespace {

using ir::Op;
using ir::Type;

Interval as_number(const Interval& x) { return x.low.type() == Type::Bool ? rising(Op::ToInt, x) : x; }

Interval negation(const Interval& x) { return between(!x.high, !x.low); }

Interval comparison(Op op, const Interval& x, const Interval& y) {
  const Expr known = x.known && y.known;
  if (op == Op::Lt || op == Op::Le) {
    return between(known && apply(op, x.high, y.low), !known || apply(op, x.low, y.high));
  }
  const Interval same =
      between(known && x.high <= y.low && y.high <= x.low, !known || (x.low <= y.high && y.low <= x.high));
  return op == Op::Eq ? same : negation(same);
}

Interval choice(const Interval& condition, const Interval& x, const Interval& y) {
  const Expr always = condition.low;
  const Expr never = !condition.high;
  if (x.low.type() == Type::Bool) {
    return between((never || x.low) && (always || y.low), (!never && x.high) || (!always && y.high));
  }
  return {select(always, x.low, select(never, y.low, min(x.low, y.low))),
          select(always, x.high, select(never, y.high, max(x.high, y.high))),
          (never || x.known) && (always || y.known)};
}

std::optional<Interval> read(Expr x, std::span<const Interval> operands) {
  Builder& builder = x.builder();
  if (x.op() == Op::Count || x.op() == Op::Segment) {
    // Both rise with the position, even on a row that decreases.
    std::vector<Expr> args = x.operands();
    const auto at = [&](Expr position) {
      args.back() = position;
      return builder.make(x.op(), args, x.imm());
    };
    return between(at(operands.back().low), at(operands.back().high));
  }
  if (x.op() == Op::Len || is_real(x.type()) || is_real(operands.back().low.type())) return std::nullopt;
  std::vector<Expr> box;
  for (const Interval& operand : operands) {
    const Interval index = as_number(operand);
    box.insert(box.end(), {index.low, index.high});
  }
  if (x.op() == Op::In) return between(builder.make(Op::AllIn, box, x.imm()), builder.make(Op::AnyIn, box, x.imm()));

  const Expr least = builder.make(Op::BoxMin, box, x.imm());
  const Expr greatest = builder.make(Op::BoxMax, box, x.imm());
  if (x.type() == Type::Bool) return between(least > 0, greatest > 0);
  return between(max(least, x.range().low), min(greatest, x.range().high));
}

}  // namespace

Interval between(Expr low, Expr high) { return between(low, high, low.builder().boolean(true)); }

Interval between(Expr low, Expr high, Expr known) {
  return {low, high, is_real(low.type()) ? known && low <= high : known};
}

Interval exactly(Expr x) { return between(x, x); }

Interval anything_like(Expr x) {
  Builder& builder = x.builder();
  constexpr double infinity = std::numeric_limits<double>::infinity();
  if (is_real(x.type())) return {x.like(-infinity), x.like(infinity), builder.boolean(false)};
  if (x.type() == Type::Bool) return between(builder.boolean(false), builder.boolean(true));
  return between(builder.integer(x.range().low), builder.integer(x.range().high));
}

Interval provided(Expr holds, const Interval& inner, Expr x) {
  const Interval outer = anything_like(x);
  return between(select(holds, inner.low, outer.low), select(holds, inner.high, outer.high));
}

Interval rising(Op op, const Interval& x) { return between(apply(op, x.low), apply(op, x.high), x.known); }

Interval over_corners(Op op, const Interval& x, const Interval& y) {
  const Expr corners[] = {apply(op, x.low, y.low), apply(op, x.high, y.low), apply(op, x.low, y.high),
                          apply(op, x.high, y.high)};
  const Expr known = x.known && y.known;
  if (y.is_point() && (op == Op::Shr || y.low.range().low >= 0)) return between(corners[0], corners[1], known);
  return between(min(min(corners[0], corners[1]), min(corners[2], corners[3])),
                 max(max(corners[0], corners[1]), max(corners[2], corners[3])), known);
}

Interval sum(Op op, const Interval& x, const Interval& y) {
  const bool adds = op == Op::Add;
  return between(apply(op, x.low, adds ? y.low : y.high), apply(op, x.high, adds ? y.high : y.low), x.known && y.known);
}

Interval magnitude(const Interval& x) {
  Builder& builder = x.low.builder();
  const Expr zero = is_real(x.low.type()) ? x.low.like(0) : builder.integer(0);
  return between(max(max(x.low, -x.high), zero), max(-x.low, x.high), x.known);
}

std::optional<Interval> bound_operator(Expr x, std::span<const Interval> operands) {
  const Op op = x.op();
  if (ir::reads_parameter(op)) return read(x, operands);
  const Interval& first = operands.front();
  const Interval& last = operands.back();
  switch (op) {
    case Op::Not: return negation(first);
    case Op::And:
    case Op::Or:
    case Op::Min:
    case Op::Max:
      return between(apply(op, first.low, last.low), apply(op, first.high, last.high), first.known && last.known);
    case Op::Lt:
    case Op::Le:
    case Op::Eq:
    case Op::Ne: return comparison(op, as_number(first), as_number(last));
    case Op::Select: return choice(first, operands[1], last);
    case Op::ToFloat:
    case Op::ToDouble: return rising(op, first);
    case Op::ToInt: return provided(first.known, rising(op, first), x);
    default: return x.type() == Type::Int ? bound_int_operator(x, operands) : bound_float_operator(x, operands);
  }
}

Interval bound_where_constant(Expr x, std::span<const Interval> operands) {
  Expr constant = x.builder().boolean(true);
  std::vector<Expr> values;
  for (const Interval& operand : operands) {
    // Equal reals can still be different zeros.
    if (is_real(operand.low.type())) return anything_like(x);
    constant = constant && equal(operand.low, operand.high);
    values.push_back(operand.low);
  }
  const Expr value = x.builder().make(x.op(), values, x.imm());
  return is_real(x.type()) ? between(value, value, constant) : provided(constant, exactly(value), x);
}

}  // namespace maskl::passes
