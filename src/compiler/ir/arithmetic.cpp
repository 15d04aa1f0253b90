#include "compiler/ir/arithmetic.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/floats.hpp"

namespace maskl::ir {
namespace {

template <class Number>
std::int64_t compare(Op op, Number x, Number y) {
  switch (op) {
    case Op::Lt: return x < y;
    case Op::Le: return x <= y;
    case Op::Eq: return x == y;
    case Op::Ne: return x != y;
    default: fail(ErrorCode::internal, "'{}' does not apply to these operands", name_of(op));
  }
}

double minimum(double x, double y) {
  if (std::isnan(x) || std::isnan(y)) return x + y;
  return x < y || (x == y && std::signbit(x)) ? x : y;
}

/// Ties go to even whatever the thread's rounding mode is.
double round_to_even(double x) { return std::abs(x - std::trunc(x)) == 0.5 ? 2 * std::round(x / 2) : std::round(x); }

}  // namespace

std::int64_t apply_int(Op op, std::int64_t x, std::int64_t y) {
  switch (op) {
    case Op::Neg: return wrapping_sub(0, x);
    case Op::Abs: return x < 0 ? wrapping_sub(0, x) : x;
    case Op::Sign: return std::clamp<std::int64_t>(x, -1, 1);
    case Op::Add: return wrapping_add(x, y);
    case Op::Sub: return wrapping_sub(x, y);
    case Op::Mul: return wrapping_mul(x, y);
    case Op::Min: return std::min(x, y);
    case Op::Max: return std::max(x, y);
    case Op::FloorDiv: return floor_div(x, y);
    case Op::Mod: return floor_mod(x, y);
    case Op::Shl: return shift_left(x, y);
    case Op::Shr: return shift_right(x, y);
    case Op::And:
    case Op::BitAnd: return x & y;
    case Op::Or:
    case Op::BitOr: return x | y;
    case Op::BitXor: return x ^ y;
    case Op::BitNot: return ~x;
    case Op::ILog2: return ilog2(x);
    case Op::Mix: return mix(x, y);
    case Op::Not: return x ^ 1;
    case Op::ToInt: return x;
    case MASKL_COMPARISON_OPS: return compare(op, x, y);
    case MASKL_READ_OPS:
    case MASKL_REAL_OPS:
    case Op::Select:
    case Op::ToFloat:
    case Op::ToDouble: break;
  }
  fail(ErrorCode::internal, "'{}' does not give an int from ints", name_of(op));
}

double apply_double(Op op, double x, double y) {
  switch (op) {
    case Op::Neg: return -x;
    case Op::Abs: return std::abs(x);
    case Op::Sign: return x > 0 || x < 0 ? std::copysign(1.0, x) : x;
    case Op::Add: return x + y;
    case Op::Sub: return x - y;
    case Op::Mul: return x * y;
    case Op::Min: return minimum(x, y);
    case Op::Max: return -minimum(-x, -y);
    case Op::Div: return x / y;
    case Op::Pow: return std::pow(x, y);
    case Op::Exp: return std::exp(x);
    case Op::Exp2: return std::exp2(x);
    case Op::Expm1: return std::expm1(x);
    case Op::Log: return std::log(x);
    case Op::Log2: return std::log2(x);
    case Op::Log1p: return std::log1p(x);
    case Op::Sqrt: return std::sqrt(x);
    case Op::Rsqrt: return 1 / std::sqrt(x);
    case Op::Tanh: return std::tanh(x);
    case Op::Sigmoid: return 1 / (1 + std::exp(-x));
    case Op::Erf: return std::erf(x);
    case Op::Sin: return std::sin(x);
    case Op::Cos: return std::cos(x);
    case Op::Tan: return std::tan(x);
    case Op::Atan: return std::atan(x);
    case Op::Floor: return std::floor(x);
    case Op::Ceil: return std::ceil(x);
    case Op::Round: return round_to_even(x);
    case Op::Fmod: return std::fmod(x, y);
    case Op::Bf16: return float_from_bf16(bf16_from_float(static_cast<float>(x)));
    case Op::F16: return float_from_f16(f16_from_float(static_cast<float>(x)));
    case Op::WithGradient:
    case Op::ToDouble: return x;
    case Op::ToFloat: return static_cast<float>(x);
    case MASKL_READ_OPS:
    case MASKL_INT_OPS:
    case MASKL_COMPARISON_OPS:
    case MASKL_LOGIC_OPS:
    case Op::Select:
    case Op::ToInt: break;
  }
  fail(ErrorCode::internal, "'{}' does not give a real from reals", name_of(op));
}

Datum apply(Op op, Type operands, Datum x, Datum y, bool in_float64) {
  const Type gives = info_of(op).gives.value_or(operands);
  const bool is_wide = in_float64 || gives == Type::Double;
  if (!is_real(operands)) {
    if (!is_real(gives)) return {.integer = apply_int(op, x.integer, y.integer)};
    return {.real = is_wide ? static_cast<double>(x.integer) : static_cast<float>(x.integer)};
  }
  if (gives == Type::Int) return {.integer = to_int(x.real)};
  if (gives == Type::Bool) return {.integer = compare(op, x.real, y.real)};
  const double result = apply_double(op, x.real, y.real);
  return {.real = is_wide ? result : static_cast<float>(result)};
}

}  // namespace maskl::ir
