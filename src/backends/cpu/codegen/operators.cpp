#include "backends/cpu/codegen/operators.hpp"

#include <algorithm>
#include <array>

#include "backends/cpu/math/math.hpp"
#include "core/fail.hpp"

namespace maskl::cpu {
namespace {

using ir::Op;

Reg like(const Reg& x, std::int64_t value) { return integer(x.kind, value); }

/// By a divisor that is neither 0 nor -1.
Reg floored_quotient(Writer& out, const Reg& x, const Reg& y, bool by_constant) {
  if (x.kind == Kind::i32 && !by_constant && std::max(x.lanes, y.lanes) > 1) {
    // No machine divides vectors of ints, and doubles divide 32-bit ones exactly.
    const Reg ratio = out.binary("fdiv", out.cast("sitofp", x, Kind::f64), out.cast("sitofp", y, Kind::f64));
    return out.cast("fptosi", out.intrinsic("floor", ratio, Kind::f64), Kind::i32);
  }
  const Reg quotient = out.binary("sdiv", x, y);
  const Reg inexact = out.compare("ne", out.binary("mul", quotient, y), x);
  const Reg negative = out.compare("slt", out.binary("xor", x, y), like(x, 0));
  return out.binary("sub", quotient, out.cast("zext", out.binary("and", inexact, negative), x.kind));
}

Reg divide(Writer& out, Op op, const Reg& x, const Reg& y, bool by_constant) {
  const Reg by_zero = out.compare("eq", y, like(y, 0));
  const Reg by_minus_one = out.compare("eq", y, like(y, -1));
  const Reg divisor = out.select(out.binary("or", by_zero, by_minus_one), like(y, 1), y);
  const Reg quotient = floored_quotient(out, x, divisor, by_constant);
  if (op == Op::Mod) return out.binary("sub", x, out.binary("mul", quotient, divisor));
  return out.select(by_zero, like(x, 0), out.select(by_minus_one, out.negate(x), quotient));
}

Reg shift(Writer& out, Op op, const Reg& x, const Reg& count) {
  const Reg last_bit = like(x, bits_of(x.kind) - 1);
  const Reg is_inside = out.compare("ule", count, last_bit);
  const Reg bits = out.select(is_inside, count, last_bit);
  return op == Op::Shr ? out.binary("ashr", x, bits) : out.select(is_inside, out.binary("shl", x, bits), like(x, 0));
}

Reg mix(Writer& out, const Reg& state, const Reg& x) {
  const auto constant = [](std::uint64_t value) { return integer(Kind::i64, static_cast<std::int64_t>(value)); };
  const auto fold = [&](const Reg& z, std::uint64_t bits) {
    return out.binary("xor", z, out.binary("lshr", z, constant(bits)));
  };
  Reg z = out.binary("add", out.binary("xor", state, x), constant(ir::mix_increment));
  z = out.binary("mul", fold(z, 30), constant(ir::mix_first_factor));
  z = out.binary("mul", fold(z, 27), constant(ir::mix_second_factor));
  return out.binary("lshr", fold(z, 31), constant(1));
}

/// NaN passes through, and -0 is below +0.
Reg float_extreme(Writer& out, Op op, const Reg& x, const Reg& y) {
  const Kind bits = x.kind == Kind::f32 ? Kind::i32 : Kind::i64;
  const Reg tie = out.binary(op == Op::Min ? "or" : "and", out.cast("bitcast", x, bits), out.cast("bitcast", y, bits));
  const Reg unequal = out.select(out.compare(op == Op::Min ? "olt" : "ogt", x, y), x, y);
  const Reg ordered = out.select(out.compare("oeq", x, y), out.cast("bitcast", tie, x.kind), unequal);
  return out.select(out.compare("uno", x, x), x, ordered);
}

Reg nearest_bf16(Writer& out, const Reg& x) {
  const Reg bits = out.cast("bitcast", x, Kind::i32);
  const Reg is_odd = out.binary("and", out.binary("lshr", bits, like(bits, 16)), like(bits, 1));
  const Reg raised = out.binary("add", bits, out.binary("add", is_odd, like(bits, 0x7fff)));
  const Reg rounded = out.cast("bitcast", out.binary("and", raised, like(bits, -0x10000)), Kind::f32);
  return out.select(out.compare("uno", x, x), x, rounded);
}

/// On aarch64, LLVM converts a vector of i64 to f32 by way of f64, and so would round twice. Bits that a double cannot
/// hold are therefore gathered into one that it can, which leaves the nearest float the same.
Reg safe_to_round([[maybe_unused]] Writer& out, const Reg& x) {
#ifdef __aarch64__
  if (x.kind == Kind::i64 && x.lanes > 1) {
    const Reg carry = out.binary("add", out.binary("and", x, like(x, 0x7ff)), like(x, 0x7ff));
    const Reg sticky = out.binary("and", out.binary("or", x, carry), like(x, -0x800));
    return out.select(out.compare("ugt", out.binary("add", x, like(x, 1LL << 53)), like(x, 1LL << 54)), sticky, x);
  }
#endif
  return x;
}

bool is_comparison(Op op) { return op >= Op::Lt && op <= Op::Ne; }

}  // namespace

Reg minimum(Writer& out, const Reg& x, const Reg& y) { return out.select(out.compare("slt", x, y), x, y); }
Reg maximum(Writer& out, const Reg& x, const Reg& y) { return out.select(out.compare("sgt", x, y), x, y); }

Reg compare(Writer& out, Op op, const Reg& x, const Reg& y) {
  const Kind kind = std::max(x.kind, y.kind);
  const auto index = static_cast<std::size_t>(op) - static_cast<std::size_t>(Op::Lt);
  const auto predicates =
      kind >= Kind::f32 ? std::array{"olt", "ole", "oeq", "une"} : std::array{"slt", "sle", "eq", "ne"};
  const Reg left = out.resize(x, kind);
  return out.compare(predicates[index], left, out.resize(y, kind));
}

Reg write_int_operator(Writer& out, Op op, std::span<const Operand> operands, bool narrow) {
  const Reg& first = operands.front().reg;
  const Reg& last = operands.back().reg;
  if (is_comparison(op)) return compare(out, op, first, last);
  if (op == Op::ToInt) return out.cast("zext", first, Kind::i32);
  const char* to_real = first.kind == Kind::i1 ? "uitofp" : "sitofp";
  if (op == Op::ToFloat) return out.cast(to_real, safe_to_round(out, first), Kind::f32);
  if (op == Op::ToDouble) return out.cast(to_real, first, Kind::f64);

  const Kind kind = narrow && op != Op::Mix ? std::max(first.kind, last.kind) : Kind::i64;
  const Reg x = out.resize(first, kind);
  const Reg y = operands.size() == 1 ? x : out.resize(last, kind);
  switch (op) {
    case Op::Neg: return out.negate(x);
    case Op::Abs: return maximum(out, x, out.negate(x));
    case Op::Sign: return minimum(out, maximum(out, x, like(x, -1)), like(x, 1));
    case Op::Add: return out.binary("add", x, y);
    case Op::Sub: return out.binary("sub", x, y);
    case Op::Mul: return out.binary("mul", x, y);
    case Op::Min: return minimum(out, x, y);
    case Op::Max: return maximum(out, x, y);
    case Op::FloorDiv:
    case Op::Mod: return divide(out, op, x, y, operands.back().range.is_point());
    case Op::Shl:
    case Op::Shr: return shift(out, op, x, y);
    case Op::And:
    case Op::BitAnd: return out.binary("and", x, y);
    case Op::Or:
    case Op::BitOr: return out.binary("or", x, y);
    case Op::BitXor: return out.binary("xor", x, y);
    case Op::Not:
    case Op::BitNot: return out.binary("xor", x, like(x, -1));
    case Op::ILog2:
      return out.binary("sub", like(x, bits_of(kind) - 1),
                        out.intrinsic("ctlz", maximum(out, x, like(x, 0)), kind, "false"));
    case Op::Mix: return mix(out, x, y);
    case MASKL_READ_OPS:
    case MASKL_REAL_OPS:
    case MASKL_COMPARISON_OPS:
    case MASKL_CONVERSION_OPS:
    case Op::Select: break;
  }
  fail(ErrorCode::internal, "the CPU back end has no '{}' of ints", name_of(op));
}

Reg write_real_operator(Writer& out, Op op, std::span<const Operand> operands, bool reproducible) {
  const Reg& x = operands.front().reg;
  const Reg& y = operands.back().reg;
  const auto constant = [&](double value) { return real(x.kind, value); };
  const auto on_host = [&](bool is_quick) {
    const std::size_t for_floats = is_quick ? Slots::quick_float_helper : Slots::exact_float_helper;
    return call_helper(out, x.kind == Kind::f64 ? Slots::double_helper : for_floats, op, operands, x.kind,
                       integer(Kind::i64, 0));
  };
  switch (op) {
    case MASKL_COMPARISON_OPS: return compare(out, op, x, y);
    case Op::Neg: return out.negate(x);
    case Op::Abs: return out.intrinsic("fabs", x, x.kind);
    case Op::Sign: {
      const Reg unless_positive = out.select(out.compare("olt", x, constant(0)), constant(-1), x);
      return out.select(out.compare("ogt", x, constant(0)), constant(1), unless_positive);
    }
    case Op::Add: return out.binary("fadd", x, y);
    case Op::Sub: return out.binary("fsub", x, y);
    case Op::Mul: return out.binary("fmul", x, y);
    case Op::Div: return out.binary("fdiv", x, y);
    case Op::Min:
    case Op::Max: return float_extreme(out, op, x, y);
    case Op::Sqrt: return out.intrinsic("sqrt", x, x.kind);
    case Op::Floor: return out.intrinsic("floor", x, x.kind);
    case Op::Ceil: return out.intrinsic("ceil", x, x.kind);
    case Op::Round: return out.intrinsic("nearbyint", x, x.kind);
    case Op::ToInt: return out.intrinsic("fptosi.sat", x, Kind::i64);
    case Op::ToFloat: return out.cast("fptrunc", x, Kind::f32);
    case Op::ToDouble: return out.cast("fpext", x, Kind::f64);
    case Op::Bf16: return nearest_bf16(out, x);
    case Op::WithGradient: return x;
    case Op::Exp:
    case Op::Exp2:
    case Op::Sigmoid:
    case Op::Tanh: return on_host(!reproducible && x.lanes == panel_rows);
    case Op::Pow:
    case Op::Expm1:
    case Op::Log:
    case Op::Log2:
    case Op::Log1p:
    case Op::Rsqrt:
    case Op::Erf:
    case Op::Sin:
    case Op::Cos:
    case Op::Tan:
    case Op::Atan:
    case Op::Fmod:
    case Op::F16: return on_host(false);
    case MASKL_READ_OPS:
    case MASKL_INT_OPS:
    case MASKL_LOGIC_OPS:
    case Op::Select: break;
  }
  fail(ErrorCode::internal, "the CPU back end has no '{}' of reals", name_of(op));
}

Reg call_helper(Writer& out, std::size_t slot, Op op, std::span<const Operand> operands, Kind kind, const Reg& tensor) {
  int lanes = 1;
  for (const Operand& operand : operands) lanes = std::max(lanes, operand.reg.lanes);
  const Reg values = out.spill_space();
  for (std::int64_t i = 0; i < std::ssize(operands); ++i) {
    const Reg address = out.advance(values, integer(Kind::i64, i), lanes * bits_of(kind) / 8);
    out.store(out.spread(out.resize(operands[i].reg, kind), lanes), address);
  }
  out.call(out.slot(slot),
           {integer(Kind::i64, static_cast<std::int64_t>(op)), integer(Kind::i64, lanes), values, tensor});
  return out.load(kind, lanes, values);
}

Reg from_cell(Writer& out, const Reg& cell, ir::Type type) {
  if (type == ir::Type::Bool) return out.compare("ne", cell, like(cell, 0));
  if (type == ir::Type::Double) return out.cast("bitcast", cell, Kind::f64);
  return type == ir::Type::Int ? cell : out.cast("bitcast", out.resize(cell, Kind::i32), Kind::f32);
}

Reg to_cell(Writer& out, const Reg& value) {
  if (value.kind == Kind::f64) return out.cast("bitcast", value, Kind::i64);
  if (value.kind == Kind::f32) return out.cast("zext", out.cast("bitcast", value, Kind::i32), Kind::i64);
  return value.kind == Kind::i1 ? out.cast("zext", value, Kind::i64) : out.resize(value, Kind::i64);
}

}  // namespace maskl::cpu
