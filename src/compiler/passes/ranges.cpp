#include "compiler/passes/ranges.hpp"

#include <algorithm>
#include <cstdint>
#include <limits>

#include "abi/batch.h"

namespace maskl::passes {
namespace {

using ir::ilog2;
using ir::Op;
using ir::Var;

constexpr Range any_int{};
constexpr Range any_bool{0, 1};
constexpr std::int64_t longest_axis = std::numeric_limits<std::int32_t>::max();
constexpr std::int64_t position_limit = abi::position_limit;

template <class T>
constexpr Range range_of_type() {
  return {std::numeric_limits<T>::min(), std::numeric_limits<T>::max()};
}

Range hull(Range x, Range y) { return {std::min(x.low, y.low), std::max(x.high, y.high)}; }

Range truth(bool always, bool never) { return {always ? 1 : 0, never ? 0 : 1}; }

/// For a function that is monotone in each operand while the other is fixed. It gives nothing where it overflows.
template <class Function>
std::optional<Range> over_corners(Range x, Range y, Function function) {
  Range result{any_int.high, any_int.low};
  for (const std::int64_t left : {x.low, x.high}) {
    for (const std::int64_t right : {y.low, y.high}) {
      const std::optional<std::int64_t> corner = function(left, right);
      if (!corner) return std::nullopt;
      result = hull(result, {*corner, *corner});
    }
  }
  return result;
}

Range of_var(Var var) {
  switch (var) {
    case Var::B:
    case Var::H: return {0, longest_axis - 1};
    case Var::QStart:
    case Var::KvStart: return {0, longest_axis};
    case Var::NumHeads:
    case Var::NumKvHeads: return {1, longest_axis};
    case Var::QLen:
    case Var::KvLen: return {0, position_limit};
    case Var::QOffset:
    case Var::KvOffset: return {-position_limit, position_limit};
    default: return {-position_limit, position_limit - 1};
  }
}

Range of_abs(Range x) {
  if (x.low == any_int.low) return any_int;
  return {std::max({x.low, -x.high, std::int64_t{0}}), std::max(-x.low, x.high)};
}

std::optional<std::int64_t> floor_quotient(std::int64_t x, std::int64_t y) {
  if (x == any_int.low && y == -1) return std::nullopt;
  return ir::floor_div(x, y);
}

Range of_floor_div(Range x, Range y) {
  Range result = y.low <= 0 && y.high >= 0 ? Range{0, 0} : Range{any_int.high, any_int.low};
  for (const Range part :
       {Range{y.low, std::min<std::int64_t>(y.high, -1)}, {std::max<std::int64_t>(y.low, 1), y.high}}) {
    if (part.low <= part.high) result = hull(result, over_corners(x, part, floor_quotient).value_or(any_int));
  }
  return result;
}

Range of_mod(Range x, Range y) {
  if (x.low >= 0 && x.high < y.low) return x;
  const std::int64_t high = y.high > 0 ? y.high - 1 : 0;
  return {y.low < 0 ? y.low + 1 : 0, x.low >= 0 ? std::min(x.high, high) : high};
}

Range of_shl(Range x, Range count) {
  if (count.low < 0 || count.high > 62) return any_int;
  const Range factor{std::int64_t{1} << count.low, std::int64_t{1} << count.high};
  return range_without_wrapping(Op::Mul, x, factor).value_or(any_int);
}

Range of_shr(Range x, Range count) {
  const Range bits = count.low < 0 ? Range{0, 63} : count;
  return over_corners(x, bits, ir::shift_right).value_or(any_int);
}

Range of_bitwise(Op op, Range x, Range y) {
  // The bits in which any operand differs from its own sign.
  const std::int64_t widest = std::max({x.high, y.high, ~x.low, ~y.low});
  const auto ones = static_cast<std::int64_t>((std::uint64_t{1} << (ilog2(widest) + 1)) - 1);
  if (op == Op::BitAnd && (x.low >= 0 || y.low >= 0)) {
    return {0, std::min(x.low >= 0 ? x.high : ones, y.low >= 0 ? y.high : ones)};
  }
  return {x.low >= 0 && y.low >= 0 ? 0 : ~ones, ones};
}

Range of_equality(Range x, Range y) { return truth(x.is_point() && x == y, x.high < y.low || y.high < x.low); }

Range of_not(Range x) { return {1 - x.high, 1 - x.low}; }

Range of_unary(Op op, Range x) {
  const auto sign = [](std::int64_t value) { return std::clamp<std::int64_t>(value, -1, 1); };
  switch (op) {
    case Op::Neg: return range_without_wrapping(Op::Sub, {0, 0}, x).value_or(any_int);
    case Op::Abs: return of_abs(x);
    case Op::Sign: return {sign(x.low), sign(x.high)};
    case Op::BitNot: return {~x.high, ~x.low};
    case Op::ILog2: return {ilog2(x.low), ilog2(x.high)};
    case Op::Not: return of_not(x);
    case Op::ToInt: return x;
    default: return any_int;
  }
}

Range of_binary(Op op, Range x, Range y) {
  switch (op) {
    case Op::Add:
    case Op::Sub:
    case Op::Mul: return range_without_wrapping(op, x, y).value_or(any_int);
    case Op::And:
    case Op::Min: return {std::min(x.low, y.low), std::min(x.high, y.high)};
    case Op::Or:
    case Op::Max: return {std::max(x.low, y.low), std::max(x.high, y.high)};
    case Op::FloorDiv: return of_floor_div(x, y);
    case Op::Mod: return of_mod(x, y);
    case Op::Shl: return of_shl(x, y);
    case Op::Shr: return of_shr(x, y);
    case Op::BitAnd:
    case Op::BitOr:
    case Op::BitXor: return of_bitwise(op, x, y);
    case Op::Lt: return truth(x.high < y.low, x.low >= y.high);
    case Op::Le: return truth(x.high <= y.low, x.low > y.high);
    case Op::Eq: return of_equality(x, y);
    case Op::Ne: return of_not(of_equality(x, y));
    default: return any_int;
  }
}

}  // namespace

Range range_of(DType dtype) {
  switch (dtype) {
    case DType::boolean: return any_bool;
    case DType::u8: return range_of_type<std::uint8_t>();
    case DType::i8: return range_of_type<std::int8_t>();
    case DType::i16: return range_of_type<std::int16_t>();
    case DType::i32: return range_of_type<std::int32_t>();
    case DType::i64:
    case DType::f16:
    case DType::bf16:
    case DType::f32:
    case DType::f64:
    case DType::e4m3:
    case DType::e5m2: break;
  }
  return any_int;
}

std::optional<Range> range_without_wrapping(Op op, Range x, Range y) {
  return over_corners(x, y, [op](std::int64_t left, std::int64_t right) -> std::optional<std::int64_t> {
    std::int64_t result = 0;
    if (op == Op::Add && __builtin_add_overflow(left, right, &result)) return std::nullopt;
    if (op == Op::Sub && __builtin_sub_overflow(left, right, &result)) return std::nullopt;
    if (op == Op::Mul && __builtin_mul_overflow(left, right, &result)) return std::nullopt;
    return result;
  });
}

Range Ranges::operator[](ir::Id id) {
  const auto index = ir::index_of(id);
  while (known_.size() <= index) known_.push_back(infer((*graph_)[static_cast<ir::Id>(known_.size())]));
  return known_[index];
}

Range Ranges::infer(const ir::Node& node) const {
  if (is_real(node.type)) return any_int;
  const Range whole_type = node.type == ir::Type::Bool ? any_bool : any_int;
  const auto operand = [&](std::size_t i) { return known_[ir::index_of(node.args[i])]; };

  switch (node.op) {
    case Op::Const: return {node.imm, node.imm};
    case Op::Var: return of_var(static_cast<Var>(node.imm));
    case Op::Scalar:
    case Op::Load: return range_of(graph_->parameters()[static_cast<std::size_t>(node.imm)].type.dtype);
    case Op::Len:
    case Op::Count:
    case Op::Prefix: return {0, longest_axis};
    case Op::Segment: return {-1, longest_axis - 1};
    case Op::Token:
    case Op::Summary: return node.type == ir::Type::Bool ? any_bool : node.range;
    case Op::Mix: return {0, ir::greatest_int};
    case Op::In:
    case Op::BoxMin:
    case Op::BoxMax:
    case Op::AnyIn:
    case Op::AllIn: return whole_type;
    case Op::Select: return operand(0).is_point() ? operand(operand(0).low != 0 ? 1 : 2) : hull(operand(1), operand(2));
    default: break;
  }
  if (is_real((*graph_)[node.args[0]].type)) return whole_type;
  return node.args.size() == 1 ? of_unary(node.op, operand(0)) : of_binary(node.op, operand(0), operand(1));
}

}  // namespace maskl::passes
