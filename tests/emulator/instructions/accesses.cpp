// Loads, stores and atomics. Every write is seen at once by every thread.
#include <cstring>

#include "core/floats.hpp"
#include "emulator/instructions/lanewise.hpp"
#include "emulator/machine/memory.hpp"

namespace maskl::emulator {
namespace {

/// One instruction's view of memory.
struct Target {
  Target(Statement& s, std::size_t address_index, std::size_t value_index)
      : space(s.take_space()),
        type(s.take_type()),
        element_bytes(type.width / (type.is_pair ? 4 : 8)),
        base(s[address_index]),
        offset(s.operand(address_index).offset),
        values(s.operand(value_index).regs),
        is_strong(s.take_any({"volatile", "relaxed", "acquire", "release", "acq_rel"}).has_value()) {
    s.ignore({"v2", "v4", "weak", "cta", "gpu", "sys", "ca", "cg", "cs", "lu", "cv", "wb", "wt"});
    while (s.take_prefixed("L1::") || s.take_prefixed("L2::")) {
    }
  }

  u64 address(Warp& warp, u32 lane) const { return warp[base][lane] + offset; }
  std::byte* locate(Warp& warp, u32 lane, Access access) const {
    // Strong accesses to shared memory may race.
    if (is_strong && space == Space::shared) access = Access::atomic;
    return warp.locate(space, address(warp, lane), element_bytes * values.size(), lane, access);
  }

  Space space;
  Type type;
  u32 element_bytes;
  Reg base;
  i64 offset;
  std::vector<Reg> values;
  bool is_strong;
};

template <class Element>
void emit_load(Statement& s, const Target& target) {
  s.emit([target, access = s.take("nc") ? Access::noncoherent : Access::read](Warp& warp, Lanes lanes) {
    const std::byte* data = nullptr;
    u64 previous = 0;
    for_each_lane(lanes, [&](u32 lane) {
      const u64 address = target.address(warp, lane);
      const bool is_local = address - static_cast<u32>(address) == local_window;
      if (data == nullptr || address != previous || is_local) data = target.locate(warp, lane, access);
      previous = address;
      for (std::size_t i = 0; i < target.values.size(); ++i) {
        Element element;
        std::memcpy(&element, data + i * sizeof(element), sizeof(element));
        warp[target.values[i]][lane] = extended(element, 8 * sizeof(element), target.type.is_signed());
      }
    });
    if (target.is_strong) warp.yield();
  });
}

void decode_load(Statement& s) {
  const Target target(s, 1, 0);
  const std::array by_size{emit_load<u8>, emit_load<u16>, emit_load<u32>, emit_load<u64>};
  by_size[std::countr_zero(target.element_bytes)](s, target);
}

void decode_store(Statement& s) {
  s.emit([target = Target(s, 0, 1)](Warp& warp, Lanes lanes) {
    for_each_lane(lanes, [&](u32 lane) {
      std::byte* data = target.locate(warp, lane, Access::write);
      for (const Reg value : target.values) {
        std::memcpy(data, &warp[value][lane], target.element_bytes);
        data += target.element_bytes;
      }
    });
  });
}

/// What it held is lost, so it reads as NaN.
void decode_discard(Statement& s) {
  constexpr u32 line_bytes = 128;
  s.ignore({"global", "L2"});
  s.emit([base = s[0], offset = s.operand(0).offset](Warp& warp, Lanes lanes) {
    for_each_lane(lanes, [&](u32 lane) {
      std::memset(warp.locate_global(warp[base][lane] + offset, line_bytes, line_bytes, Access::write), -1, line_bytes);
    });
  });
}

enum class Update : u8 { add, inc, dec, min, max, bit_and, bit_or, bit_xor, exchange, compare_and_swap };

float flushed(float x) { return (std::bit_cast<u32>(x) & 0x7f800000) == 0 ? x * 0 : x; }

u64 sum_of_halves(Type type, u64 x, u64 y) {
  const auto low = [](u64 pair) { return static_cast<u16>(pair); };
  if (type.kind == Type::brain) return bf16_from_float(float_from_bf16(low(x)) + float_from_bf16(low(y)));
  return f16_from_float(float_from_f16(low(x)) + float_from_f16(low(y)));
}

u64 sum_of(const Target& target, u64 x, u64 y) {
  if (target.type.is_pair) return sum_of_halves(target.type, x, y) | sum_of_halves(target.type, x >> 16, y >> 16) << 16;
  if (!target.type.is_float()) return x + y;
  if (target.type.width == 64) return to_register(from_register<double>(x) + from_register<double>(y));
  return to_register(flushed(flushed(from_register<float>(x)) + flushed(from_register<float>(y))));
}

u64 updated(const Target& target, Update update, u64 old, u64 value, u64 replacement) {
  const u64 sign = target.type.is_signed() ? u64{1} << (target.type.width - 1) : 0;
  switch (update) {
    case Update::add: return sum_of(target, old, value);
    case Update::inc: return old >= value ? 0 : old + 1;
    case Update::dec: return old == 0 || old > value ? value : old - 1;
    case Update::min: return (old ^ sign) < (value ^ sign) ? old : value;
    case Update::max: return (old ^ sign) > (value ^ sign) ? old : value;
    case Update::bit_and: return old & value;
    case Update::bit_or: return old | value;
    case Update::bit_xor: return old ^ value;
    case Update::exchange: return value;
    default: return old == value ? replacement : old;
  }
}

void decode_atomic(Statement& s) {
  const std::size_t first = s.opcode == "atom" ? 1 : 0;
  const Target target(s, first, first + 1);
  if (target.type.is_float() && target.type.width < 32 && !(target.type.is_pair && s.take("noftz"))) s.unsupported();
  const auto update =
      static_cast<Update>(s.take_one({"add", "inc", "dec", "min", "max", "and", "or", "xor", "exch", "cas"}));
  const std::vector<Reg> results = first == 1 ? s.operand(0).regs : std::vector(target.values.size(), sink_register);
  const Reg replacement = update == Update::compare_and_swap ? s[first + 2] : sink_register;
  s.emit([=](Warp& warp, Lanes lanes) {
    for_each_lane(lanes, [&](u32 lane) {
      std::byte* data = target.locate(warp, lane, Access::atomic);
      for (std::size_t i = 0; i < results.size(); ++i, data += target.element_bytes) {
        u64 old = 0;
        std::memcpy(&old, data, target.element_bytes);
        const u64 value = warp[target.values[i]][lane] & low_bits(8 * target.element_bytes);
        const u64 result = updated(target, update, old, value, warp[replacement][lane]);
        std::memcpy(data, &result, target.element_bytes);
        warp[results[i]][lane] = old;
      }
    });
  });
}

}  // namespace

bool decode_access(Statement& s) {
  if (s.opcode == "ld" || s.opcode == "ldu") {
    decode_load(s);
  } else if (s.opcode == "st") {
    decode_store(s);
  } else if (s.opcode == "atom" || s.opcode == "red") {
    decode_atomic(s);
  } else if (s.opcode == "discard") {
    decode_discard(s);
  } else if (s.opcode == "prefetch") {
    s.take_space();
    s.ignore({"L1", "L2", "L2::evict_last", "L2::evict_normal", "tensormap"});
  } else {
    return false;
  }
  return true;
}

}  // namespace maskl::emulator
