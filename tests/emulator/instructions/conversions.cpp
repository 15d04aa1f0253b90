// cvt. A float goes by way of f32 or f64, which hold the narrower formats exactly.
#include <algorithm>
#include <cfenv>
#include <cmath>

#include "core/floats.hpp"
#include "emulator/instructions/lanewise.hpp"

namespace maskl::emulator {
namespace {

void convert_integer(Statement& s, Type to, Type from) {
  emit_lanewise(s,
                [=](u64 x) { return extended(extended(x, from.width, from.is_signed()), to.width, to.is_signed()); });
}

template <class Float>
void emit_float_of_integer(Statement& s, Type from, Reg to) {
  const auto convert = [from](u64 x) {
    const u64 value = extended(x, from.width, from.is_signed());
    return from.is_signed() ? static_cast<Float>(static_cast<i64>(value)) : static_cast<Float>(value);
  };
  emit_lanewise(s, to, convert, s[1]);
}

/// NaN becomes 0, except from f64 or to 64 bits, where it becomes the top bit alone.
void emit_integer_of_double(Statement& s, Type to, Type from, Reg value) {
  const u64 top_bit = u64{1} << (to.width - 1);
  const u64 of_nan = from.width == 64 || to.width == 64 ? top_bit : 0;
  const auto convert = [=, bound = std::ldexp(1.0, to.width - (to.is_signed() ? 1 : 0))](double x) -> u64 {
    if (std::isnan(x)) return of_nan;
    if (x >= bound) return to.is_signed() ? top_bit - 1 : low_bits(to.width);
    return to.is_signed() ? static_cast<i64>(std::max(x, -bound)) : static_cast<u64>(std::max(x, 0.0));
  };
  emit_lanewise(s, s[0], convert, value);
}

void convert_to_pair(Statement& s, Type to, Type from) {
  s.ignore({"rn"});
  if (to.kind == Type::e4m3) s.take_one({"satfinite"});
  const std::vector<Reg> halves{s.temporary(), s.temporary()};
  for (u32 half = 0; half < 2; ++half) {
    if (from.is_pair) emit_widening(s, from, halves[half], s[1], half * from.width);
    emit_narrowing(s, to, halves[half], from.is_pair ? halves[half] : s[2 - half]);
  }
  emit_packing(s, s[0], halves, to.width);
}

/// Returns a register that holds the source as f64, rounded to a whole number if that is asked for.
Reg emit_double(Statement& s, Type from, bool flushes) {
  Reg value = s[1];
  if (from.width != 64) {
    value = s.temporary();
    emit_widening(s, from, value, s[1], 0);
    if (flushes) emit_flush(s, value, value);
    emit_lanewise(
        s, value, [](float x) { return double{x}; }, value);
  }
  const std::optional<u32> direction = s.take_any({"rni", "rzi", "rmi", "rpi"});
  if (!direction) return value;
  const auto round = [which = *direction](double x) {
    return which == 0 ? std::nearbyint(x) : (which == 1 ? std::trunc(x) : (which == 2 ? std::floor(x) : std::ceil(x)));
  };
  const Reg whole = s.temporary();
  emit_lanewise(s, whole, round, value);
  return whole;
}

void convert_to_float(Statement& s, Type to, Type from, bool flushes) {
  const int rounding = take_rounding(s);
  if (to.width == 16 && rounding != FE_TONEAREST) s.unsupported();
  if (!from.is_float()) {
    (to.width == 64 ? emit_float_of_integer<double> : emit_float_of_integer<float>)(s, from, s[0]);
  } else if (to.width == 64) {
    emit_lanewise(
        s, s[0], [](u64 bits) { return bits; }, emit_double(s, from, flushes));
  } else {
    emit_lanewise(
        s, s[0], [](double x) { return static_cast<float>(x); }, emit_double(s, from, flushes));
  }
  s.round_last(rounding);
  if (to.width == 32 && flushes) emit_flush(s, s[0], s[0]);
  if (to.width != 64 && s.take("sat")) emit_saturation(s, s[0]);
  if (to.width == 16) emit_narrowing(s, to, s[0], s[0]);
}

}  // namespace

void emit_widening(Statement& s, Type from, Reg to, Reg source, u32 shift) {
  if (from.width == 32)
    return emit_lanewise(
        s, to, [](u64 bits) { return bits; }, source);
  if (from.kind == Type::e4m3)
    return emit_lanewise(
        s, to, [shift](u32 x) { return float_from_e4m3(x >> shift); }, source);
  if (from.kind == Type::brain)
    return emit_lanewise(
        s, to, [shift](u32 x) { return float_from_bf16(x >> shift); }, source);
  emit_lanewise(
      s, to, [shift](u32 x) { return float_from_f16(x >> shift); }, source);
}

void emit_narrowing(Statement& s, Type type, Reg to, Reg source) {
  if (type.kind == Type::e4m3)
    return emit_lanewise(
        s, to, [](float x) { return e4m3_from_float(std::clamp(x, -448.0F, 448.0F)); }, source);
  if (type.kind == Type::brain)
    return emit_lanewise(
        s, to, [](float x) { return bf16_from_float(x); }, source);
  emit_lanewise(
      s, to, [](float x) { return f16_from_float(x); }, source);
}

bool decode_conversion(Statement& s) {
  if (s.opcode != "cvt") return false;
  const Type to = s.take_type();
  const Type from = s.take_type();
  const bool flushes = s.take("ftz");
  if (to.is_pair) {
    convert_to_pair(s, to, from);
  } else if (to.is_float()) {
    convert_to_float(s, to, from, flushes);
  } else if (from.is_float()) {
    s.ignore({"sat"});
    emit_integer_of_double(s, to, from, emit_double(s, from, flushes));
  } else {
    convert_integer(s, to, from);
  }
  return true;
}

}  // namespace maskl::emulator
