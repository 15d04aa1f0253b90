// Integer arithmetic. Where the low bits of a result depend only on the operands' low bits, one operation of 64 bits
// serves every type.
#include <algorithm>

#include "emulator/instructions/lanewise.hpp"

namespace maskl::emulator {
namespace {

__extension__ using i128 = __int128;
__extension__ using u128 = unsigned __int128;

/// Reads a register as its type's value.
struct Reader {
  explicit Reader(Type type) : mask(low_bits(type.width)), sign(type.is_signed() ? (mask >> 1) + 1 : 0) {}
  u64 operator()(u64 x) const { return ((x & mask) ^ sign) - sign; }
  i128 exactly(u64 x) const { return i128{(x & mask) ^ sign} - sign; }
  bool is_less(u64 x, u64 y) const { return ((x ^ sign) & mask) < ((y ^ sign) & mask); }

  u64 mask;
  u64 sign;
};

void emit_product(Statement& s, Type type, Reg to) {
  const Reader read(type);
  if (s.take_one({"hi", "lo", "wide"}) != 0) {
    return emit_lanewise(
        s, to, [read](u64 x, u64 y) { return read(x) * read(y); }, s[1], s[2]);
  }
  const auto high = [read, width = type.width](u64 x, u64 y) {
    return static_cast<u64>(static_cast<u128>(read.exactly(x)) * static_cast<u128>(read.exactly(y)) >> width);
  };
  emit_lanewise(s, to, high, s[1], s[2]);
}

void emit_addition(Statement& s, Type type, Reg a, Reg b) {
  const bool subtracts = s.opcode.starts_with("sub");
  const bool takes_carry = s.opcode.ends_with('c');
  const bool gives_carry = s.take("cc");
  if (!takes_carry && !gives_carry) {
    return emit_lanewise(
        s, s[0], [flip = -u64{subtracts}](u64 x, u64 y) { return x + ((y ^ flip) - flip); }, a, b);
  }
  s.emit([=, to = s[0], mask = low_bits(type.width)](Warp& warp, Lanes lanes) {
    for_each_lane(lanes, [&](u32 lane) {
      const u128 first = warp[a][lane] & mask;
      const u128 second = u128{warp[b][lane] & mask} + (takes_carry ? warp[carry_register][lane] & 1 : 0);
      const u128 result = subtracts ? first - second : first + second;
      warp[to][lane] = static_cast<u64>(result);
      if (gives_carry) warp[carry_register][lane] = static_cast<u64>(result >> type.width) & 1;
    });
  });
}

/// PTX leaves the result of dividing by zero to the machine.
void emit_division(Statement& s, Type type) {
  emit_lanewise(s, [read = Reader(type), wants_remainder = s.opcode == "rem"](u64 x, u64 y) {
    if (read(y) == 0) return poison;
    u64 quotient = read(x) / read(y);
    if (read.sign != 0) quotient = read(y) == ~u64{0} ? -x : static_cast<i64>(read(x)) / static_cast<i64>(read(y));
    return wants_remainder ? x - quotient * y : quotient;
  });
}

}  // namespace

bool decode_integer(Statement& s) {
  const std::string_view op = s.opcode;
  if (op == "add" || op == "addc" || op == "sub" || op == "subc") {
    emit_addition(s, s.take_type(), s[1], s[2]);
  } else if (op == "mul") {
    emit_product(s, s.take_type(), s[0]);
  } else if (op == "mad" || op == "madc") {
    const Type type = s.take_type();
    const Reg product = s.temporary();
    emit_product(s, type, product);
    emit_addition(s, type, product, s[3]);
  } else if (op == "div" || op == "rem") {
    emit_division(s, s.take_type());
  } else if (op == "min" || op == "max") {
    emit_lanewise(s, [read = Reader(s.take_type()), wants_least = op == "min"](u64 x, u64 y) {
      return read.is_less(x, y) == wants_least ? x : y;
    });
  } else if (op == "neg") {
    s.take_type();
    emit_lanewise(s, [](u64 x) { return -x; });
  } else if (op == "abs") {
    emit_lanewise(s, [read = Reader(s.take_type())](u64 x) { return (x & read.sign) != 0 ? -x : x; });
  } else {
    return false;
  }
  return true;
}

}  // namespace maskl::emulator
