// Float arithmetic. Approximate instructions are as exact as the host's functions. Halves are computed as f32.
#include <algorithm>
#include <cfenv>
#include <cmath>
#include <limits>

#include "emulator/instructions/lanewise.hpp"

namespace maskl::emulator {
namespace {

using Sources = std::vector<Reg>;

constexpr std::array<std::string_view, 19> opcodes{"add", "sub",      "mul",  "fma", "mad", "div",  "min",
                                                   "max", "copysign", "abs",  "neg", "rcp", "sqrt", "rsqrt",
                                                   "ex2", "lg2",      "tanh", "sin", "cos"};

template <class Float>
void emit_extreme(Statement& s, Reg to, const Sources& x, bool keeps_nan) {
  const auto extreme = [keeps_nan, wants_least = s.opcode == "min"](Float a, Float b) {
    const bool a_is_less = (a < b) | ((a == b) & (std::copysign(Float{1}, a) < 0));
    const Float chosen = a_is_less == wants_least ? a : b;
    const Float despite_nan = std::isnan(a) ? b : (std::isnan(b) ? a : chosen);
    return keeps_nan & std::isunordered(a, b) ? std::numeric_limits<Float>::quiet_NaN() : despite_nan;
  };
  emit_lanewise(s, to, extreme, x[0], x[1]);
}

template <class Float>
void emit_unary(Statement& s, Reg to, Reg x) {
  using Function = Float (*)(Float);
  const std::initializer_list<std::pair<std::string_view, Function>> functions{
      {"abs", [](Float a) { return std::abs(a); }},  {"neg", [](Float a) { return -a; }},
      {"rcp", [](Float a) { return 1 / a; }},        {"sqrt", [](Float a) { return std::sqrt(a); }},
      {"ex2", [](Float a) { return std::exp2(a); }}, {"rsqrt", [](Float a) { return 1 / std::sqrt(a); }},
      {"lg2", [](Float a) { return std::log2(a); }}, {"tanh", [](Float a) { return std::tanh(a); }},
      {"sin", [](Float a) { return std::sin(a); }},  {"cos", [](Float a) { return std::cos(a); }}};
  for (const auto& entry : functions) {
    if (entry.first == s.opcode)
      return emit_lanewise(
          s, to, [function = entry.second](Float a) { return function(a); }, x);
  }
  s.unsupported();
}

template <class Float>
void emit_arithmetic(Statement& s, Reg to, const Sources& x, bool keeps_nan) {
  const std::string_view op = s.opcode;
  if (x.size() == 1) return emit_unary<Float>(s, to, x[0]);
  if (op == "fma" || op == "mad") {
    return emit_lanewise(
        s, to, [](Float a, Float b, Float c) { return std::fma(a, b, c); }, x[0], x[1], x.at(2));
  }
  if (x.size() != 2) s.unsupported();
  if (op == "add")
    return emit_lanewise(
        s, to, [](Float a, Float b) { return a + b; }, x[0], x[1]);
  if (op == "sub")
    return emit_lanewise(
        s, to, [](Float a, Float b) { return a - b; }, x[0], x[1]);
  if (op == "mul")
    return emit_lanewise(
        s, to, [](Float a, Float b) { return a * b; }, x[0], x[1]);
  if (op == "div")
    return emit_lanewise(
        s, to, [](Float a, Float b) { return a / b; }, x[0], x[1]);
  if (op == "copysign")
    return emit_lanewise(
        s, to, [](Float a, Float b) { return std::copysign(b, a); }, x[0], x[1]);
  emit_extreme<Float>(s, to, x, keeps_nan);
}

void emit_halves(Statement& s, Type type, const Sources& sources, bool keeps_nan) {
  Sources results;
  for (u32 half = 0; half < (type.is_pair ? 2 : 1); ++half) {
    Sources wide;
    for (const Reg source : sources) emit_widening(s, type, wide.emplace_back(s.temporary()), source, 16 * half);
    results.push_back(type.is_pair ? s.temporary() : s[0]);
    emit_arithmetic<float>(s, wide[0], wide, keeps_nan);
    emit_narrowing(s, type, results.back(), wide[0]);
  }
  if (type.is_pair) emit_packing(s, s[0], results, 16);
}

}  // namespace

int take_rounding(Statement& s) {
  return std::array{FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD,
                    FE_UPWARD}[s.take_any({"rn", "rz", "rm", "rp"}).value_or(0)];
}

void emit_flush(Statement& s, Reg to, Reg source) {
  emit_lanewise(
      s, to, [](u64 bits) { return (bits & 0x7f800000) == 0 ? bits & 0x80000000 : bits; }, source);
}

void emit_saturation(Statement& s, Reg value) {
  emit_lanewise(
      s, value, [](float x) { return x > 0 ? std::min(x, 1.0F) : 0.0F; }, value);
}

bool decode_float(Statement& s) {
  const std::optional<Type> peeked = s.peek_type();
  if (!peeked || !peeked->is_float() || std::find(opcodes.begin(), opcodes.end(), s.opcode) == opcodes.end()) {
    return false;
  }
  const Type type = s.take_type();
  const bool keeps_nan = s.take("NaN");
  const bool flushes = s.take("ftz") && type.width == 32;
  const int rounding = take_rounding(s);
  s.ignore({"approx", "full"});
  Sources sources;
  for (std::size_t i = 1; i < s.operands.size(); ++i) {
    sources.push_back(flushes ? s.temporary() : s[i]);
    if (flushes) emit_flush(s, sources.back(), s[i]);
  }
  if (type.width == 16) {
    emit_halves(s, type, sources, keeps_nan);
    return true;
  }
  if (type.is_pair) s.unsupported();
  (type.width == 32 ? emit_arithmetic<float> : emit_arithmetic<double>)(s, s[0], sources, keeps_nan);
  s.round_last(rounding);
  if (flushes) emit_flush(s, s[0], s[0]);
  if (type.width == 32 && s.take("sat")) emit_saturation(s, s[0]);
  return true;
}

}  // namespace maskl::emulator
