// Logic, shifts and bit fields. A predicate is its register's lowest bit.
#include <algorithm>

#include "emulator/instructions/lanewise.hpp"

namespace maskl::emulator {
namespace {

u64 looked_up(u64 a, u64 b, u64 c, u64 table) {
  u64 result = 0;
  for (u32 row = 0; row < 8; ++row) {
    if ((table >> row & 1) != 0)
      result |= ((row & 4) != 0 ? a : ~a) & ((row & 2) != 0 ? b : ~b) & ((row & 1) != 0 ? c : ~c);
  }
  return result;
}

u32 permuted(u32 low, u32 high, u32 selectors) {
  const u64 bytes = u64{high} << 32 | low;
  u32 result = 0;
  for (u32 i = 0; i < 4; ++i) {
    const u32 selector = selectors >> 4 * i;
    const u32 byte = bytes >> 8 * (selector & 7) & 0xff;
    result |= ((selector & 8) != 0 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

bool decode_logic(Statement& s) {
  if (s.opcode == "and") {
    emit_lanewise(s, [](u64 x, u64 y) { return x & y; });
  } else if (s.opcode == "or") {
    emit_lanewise(s, [](u64 x, u64 y) { return x | y; });
  } else if (s.opcode == "xor") {
    emit_lanewise(s, [](u64 x, u64 y) { return x ^ y; });
  } else if (s.opcode == "not") {
    emit_lanewise(s, [](u64 x) { return ~x; });
  } else if (s.opcode == "lop3") {
    emit_lanewise(s, [](u64 a, u64 b, u64 c, u64 table) { return looked_up(a, b, c, table); });
  } else if (s.opcode == "prmt") {
    emit_lanewise(s, [](u32 low, u32 high, u32 selectors) { return permuted(low, high, selectors); });
  } else {
    return false;
  }
  return true;
}

bool decode_shift(Statement& s, Type type) {
  if (s.opcode == "shl") {
    emit_lanewise(s, [](u64 x, u32 count) { return count < 64 ? x << (count & 63) : 0; });
  } else if (s.opcode == "shr" && type.is_signed()) {
    emit_lanewise(s, [spare = 64 - type.width](u64 x, u32 count) {
      return static_cast<i64>(x << spare) >> std::min<u64>(u64{count} + spare, 63);
    });
  } else if (s.opcode == "shr") {
    emit_lanewise(
        s, [mask = low_bits(type.width)](u64 x, u32 count) { return count < 64 ? (x & mask) >> (count & 63) : 0; });
  } else if (s.opcode == "shf") {
    const bool goes_left = s.take_one({"r", "l"}) != 0;
    const bool clamps = s.take_one({"wrap", "clamp"}) != 0;
    emit_lanewise(s, [=](u32 low, u32 high, u32 count) {
      const u32 shift = clamps ? std::min(count, 32U) : count % 32;
      return (u64{high} << 32 | low) >> (goes_left ? 32 - shift : shift);
    });
  } else {
    return false;
  }
  return true;
}

bool decode_count(Statement& s, Type type) {
  const u32 width = type.width;
  if (s.opcode == "popc") {
    emit_lanewise(s, [width](u64 x) { return std::popcount(x & low_bits(width)); });
  } else if (s.opcode == "clz") {
    emit_lanewise(s, [width](u64 x) { return width - std::bit_width(x & low_bits(width)); });
  } else if (s.opcode == "bfind") {
    emit_lanewise(s, [type, gives_shift = s.take("shiftamt")](u64 x) {
      const bool is_negative = type.is_signed() && (x >> (type.width - 1) & 1) != 0;
      const u64 length = std::bit_width((is_negative ? ~x : x) & low_bits(type.width));
      return gives_shift && length != 0 ? type.width - length : length - 1;
    });
  } else {
    return false;
  }
  return true;
}

bool decode_field(Statement& s, Type type) {
  if (s.opcode == "bfe") {
    emit_lanewise(s, [type](u64 x, u8 start, u8 length) -> u64 {
      if (length == 0 || (start >= type.width && !type.is_signed())) return 0;
      const u32 first = std::min<u32>(start, type.width - 1);
      return extended(x >> first, std::min<u32>(length, type.width - first), type.is_signed());
    });
  } else if (s.opcode == "bfi") {
    emit_lanewise(s, [](u64 field, u64 x, u8 start, u8 length) {
      return start < 64 ? (x & ~(low_bits(length) << start)) | (field & low_bits(length)) << start : x;
    });
  } else if (s.opcode == "brev") {
    emit_lanewise(s, [width = type.width](u64 x) {
      u64 reversed = 0;
      for (u32 bit = 0; bit < width; ++bit) reversed = reversed << 1 | (x >> bit & 1);
      return reversed;
    });
  } else {
    return false;
  }
  return true;
}

}  // namespace

bool decode_bits(Statement& s) {
  const std::optional<Type> type = s.peek_type();
  if (!type || !(decode_logic(s) || decode_shift(s, *type) || decode_count(s, *type) || decode_field(s, *type))) {
    return false;
  }
  s.take_type();
  return true;
}

}  // namespace maskl::emulator
