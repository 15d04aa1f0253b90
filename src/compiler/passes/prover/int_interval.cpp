// Intervals through Int arithmetic. Where ranges allow an operator to wrap, the tile checks that it does not.
#include <algorithm>
#include <bit>
#include <cstdint>

#include "compiler/passes/prover/interval.hpp"

namespace maskl::passes {
namespace {

using ir::Op;

constexpr std::int64_t power_of_two(int exponent) { return std::int64_t{1} << exponent; }

Range span_of(const Interval& x) { return {x.low.range().low, x.high.range().high}; }

Expr within(const Interval& x, std::int64_t limit) { return x.low >= -limit && x.high <= limit; }

Interval add_or_subtract(Op op, const Interval& x, const Interval& y, Expr result) {
  const Interval plain = sum(op, x, y);
  if (range_without_wrapping(op, span_of(x), span_of(y))) return plain;
  // Sliding an interval round the circle of Ints breaks it only if its ends change order.
  if (x.is_point() || y.is_point()) return provided(plain.low <= plain.high, plain, result);
  return provided(within(x, power_of_two(62) - 1) && within(y, power_of_two(62) - 1), plain, result);
}

Expr product_fits(const Interval& x, const Interval& y) {
  if (range_without_wrapping(Op::Mul, span_of(x), span_of(y))) return x.low.builder().boolean(true);
  const auto size_of = [](const Interval& factor) { return std::max(~span_of(factor).low, span_of(factor).high); };
  const bool x_is_smaller = size_of(x) <= size_of(y);
  const std::int64_t size = std::max<std::int64_t>(std::min(size_of(x), size_of(y)), 0);
  const std::int64_t limit = size < power_of_two(48) ? size + 1 : power_of_two(31);
  return within(x_is_smaller ? x : y, limit) && within(x_is_smaller ? y : x, ir::greatest_int / limit);
}

Interval multiply(const Interval& x, const Interval& y, Expr result) {
  return provided(product_fits(x, y), x.is_point() ? over_corners(Op::Mul, y, x) : over_corners(Op::Mul, x, y), result);
}

Interval absolute(const Interval& x, Expr result) { return provided(x.low > ir::least_int, magnitude(x), result); }

Interval divide(const Interval& x, const Interval& y, Expr result) {
  const Expr monotone = y.low > 0 || (x.low > ir::least_int && (equal(y.low, y.high) || y.high < 0));
  return provided(monotone, over_corners(Op::FloorDiv, x, y), result);
}

Interval remainder(const Interval& x, const Interval& y) {
  const Expr one_period =
      equal(y.low, y.high) && equal(apply(Op::FloorDiv, x.low, y.low), apply(Op::FloorDiv, x.high, y.low));
  return between(select(one_period, apply(Op::Mod, x.low, y.low), min(y.low, -1) + 1),
                 select(one_period, apply(Op::Mod, x.high, y.low), max(y.high, 1) - 1));
}

Interval low_bits(const Interval& x, Expr ones) {
  const Expr one_period = (x.low ^ x.high) <= ones && (x.low ^ x.high) >= 0;
  return between(select(one_period, x.low & ones, ones.builder().integer(0)), select(one_period, x.high & ones, ones));
}

Interval shift_left(const Interval& x, const Interval& count, Expr result) {
  const auto factor = [](Expr bits) { return apply(Op::Shl, bits.builder().integer(1), clamp(bits, {0, 62})); };
  const Interval factors = between(factor(count.low), factor(count.high));
  return provided(count.low >= 0 && count.high <= 62 && product_fits(x, factors), over_corners(Op::Mul, x, factors),
                  result);
}

/// The bits that are not the same throughout: all from the highest in which the ends differ.
Expr varying_bits(const Interval& x) {
  Builder& builder = x.low.builder();
  const Expr differing = x.low ^ x.high;
  return select(differing < 0, builder.integer(-1),
                apply(Op::Shl, builder.integer(1), apply(Op::ILog2, differing) + 1) - 1);
}

/// The result lies between the bits that are always set and those that can be, if those agree on its sign.
Interval bitwise(Op op, const Interval& x, const Interval& y, Expr result) {
  const Expr in_x = varying_bits(x);
  const Expr in_y = varying_bits(y);
  const Interval bits = op == Op::BitXor
                            ? between((x.low ^ y.low) & ~(in_x | in_y), (x.low ^ y.low) | in_x | in_y)
                            : between(apply(op, x.low & ~in_x, y.low & ~in_y), apply(op, x.low | in_x, y.low | in_y));
  return provided((bits.low ^ bits.high) >= 0, bits, result);
}

bool is_low_ones(Expr x) {
  return x.op() == Op::Const && x.imm() >= 0 && std::has_single_bit(static_cast<std::uint64_t>(x.imm()) + 1);
}

}  // namespace

bool keeps_low_bits(Expr x) { return x.op() == Op::BitAnd && std::ranges::any_of(x.operands(), is_low_ones); }

std::optional<Interval> bound_int_operator(Expr x, std::span<const Interval> operands) {
  const Interval& first = operands.front();
  const Interval& last = operands.back();
  if (keeps_low_bits(x)) return is_low_ones(x.operand(1)) ? low_bits(first, last.low) : low_bits(last, first.low);
  switch (x.op()) {
    case Op::Neg: return add_or_subtract(Op::Sub, exactly(x.builder().integer(0)), first, x);
    case Op::Abs: return absolute(first, x);
    case Op::BitNot: return between(~first.high, ~first.low);
    case Op::Sign:
    case Op::ILog2: return rising(x.op(), first);
    case Op::Add:
    case Op::Sub: return add_or_subtract(x.op(), first, last, x);
    case Op::Mul: {
      if (!x.operand(0).same(x.operand(1))) return multiply(first, last, x);
      const Interval size = absolute(first, apply(Op::Abs, x.operand(0)));
      return multiply(size, size, x);
    }
    case Op::FloorDiv: return divide(first, last, x);
    case Op::Mod: return remainder(first, last);
    case Op::Shl: return shift_left(first, last, x);
    case Op::Shr: return provided(last.low >= 0 || equal(last.low, last.high), over_corners(Op::Shr, first, last), x);
    case Op::BitAnd:
    case Op::BitOr:
    case Op::BitXor: return bitwise(x.op(), first, last, x);
    case Op::Mix:
    // bound_operator takes the rest itself, or they are not on Ints.
    case Op::Min:
    case Op::Max:
    case Op::Select:
    case MASKL_READ_OPS:
    case MASKL_REAL_OPS:
    case MASKL_COMPARISON_OPS:
    case MASKL_LOGIC_OPS:
    case MASKL_CONVERSION_OPS: break;
  }
  return std::nullopt;
}

}  // namespace maskl::passes
