// Copies between registers, and comparisons.
#include "emulator/instructions/lanewise.hpp"
#include "emulator/machine/memory.hpp"

namespace maskl::emulator {
namespace {

void emit_sum(Statement& s, Reg to, Reg source, u64 addend) {
  emit_lanewise(
      s, to, [addend](u64 x) { return x + addend; }, source);
}

void decode_mov(Statement& s) {
  const u32 width = s.take_type().width;
  const std::vector<Reg>& to = s.operand(0).regs;
  const std::vector<Reg>& from = s.operand(1).regs;
  if (from.size() > 1) return emit_packing(s, s[0], from, width / from.size());
  // Time flies, so that a kernel which waits for it ends soon.
  if (s[1] == clock_register) emit_sum(s, clock_register, clock_register, 1 << 20);
  if (to.size() == 1) return emit_sum(s, s[0], s[1], s.operand(1).offset);
  u32 shift = 0;
  for (const Reg part : to) {
    emit_lanewise(
        s, part, [shift](u64 x) { return x >> shift; }, s[1]);
    shift += width / to.size();
  }
}

void decode_cvta(Statement& s) {
  const bool leaves_generic = s.take("to");
  const u64 window = s.take_space() == Space::shared ? shared_window : 0;
  s.take_one({"u64"});
  emit_sum(s, s[0], s[1], s.operand(1).offset + (leaves_generic ? -window : window));
}

enum Order : u8 { less = 1, equal = 2, greater = 4, unordered = 8 };

/// The orders for which the comparison holds.
u32 take_relation(Statement& s) {
  if (const auto relation = s.take_any({"lo", "ls", "hi", "hs"})) {
    return std::array<u32, 4>{less, less | equal, greater, greater | equal}[*relation];
  }
  // Listed so that each one's position is its set of orders.
  return 1 + s.take_one({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"});
}

template <class Float>
void emit_float_comparison(Statement& s, Reg to, u32 relation, Reg a, Reg b) {
  const auto holds = [relation](Float x, Float y) {
    return (relation & (x < y ? less : (x == y ? equal : (x > y ? greater : unordered)))) != 0;
  };
  emit_lanewise(s, to, holds, a, b);
}

void emit_comparison(Statement& s, Reg to) {
  const u32 relation = take_relation(s);
  const Type type = s.take_type();
  if (type.is_pair) s.unsupported();
  if (type.is_float() && type.width == 64) return emit_float_comparison<double>(s, to, relation, s[1], s[2]);
  if (type.is_float()) {
    const std::array<Reg, 2> values{s.temporary(), s.temporary()};
    const bool flushes = s.take("ftz");
    for (u32 i = 0; i < 2; ++i) {
      emit_widening(s, type, values[i], s[1 + i], 0);
      if (flushes) emit_flush(s, values[i], values[i]);
    }
    return emit_float_comparison<float>(s, to, relation, values[0], values[1]);
  }
  const u64 sign = type.is_signed() ? u64{1} << (type.width - 1) : 0;
  const auto holds = [relation, sign, mask = low_bits(type.width)](u64 a, u64 b) {
    const u64 x = (a ^ sign) & mask;
    const u64 y = (b ^ sign) & mask;
    return u64{relation} >> (u64{x >= y} + u64{x > y}) & 1;
  };
  emit_lanewise(s, to, holds, s[1], s[2]);
}

}  // namespace

void emit_packing(Statement& s, Reg to, const std::vector<Reg>& parts, u32 part_width) {
  Reg high = parts.back();
  for (std::size_t part = parts.size() - 1; part-- > 0;) {
    const Reg both = part == 0 ? to : s.temporary();
    const auto join = [part_width, mask = low_bits(part_width)](u64 x, u64 y) { return (x & mask) | y << part_width; };
    emit_lanewise(s, both, join, parts[part], high);
    high = both;
  }
}

bool decode_move(Statement& s) {
  if (s.opcode == "mov") {
    decode_mov(s);
  } else if (s.opcode == "cvta") {
    decode_cvta(s);
  } else if (s.opcode == "selp") {
    s.take_type();
    emit_lanewise(s, [](u64 x, u64 y, u64 predicate) { return (predicate & 1) != 0 ? x : y; });
  } else {
    return false;
  }
  return true;
}

bool decode_comparison(Statement& s) {
  if (s.opcode != "setp") return false;
  emit_comparison(s, s[0]);
  return true;
}

}  // namespace maskl::emulator
