// What all of the emulator uses.
#pragma once

#include <fmt/core.h>

#include <bit>
#include <cstddef>
#include <cstdint>
#include <stdexcept>

namespace maskl::emulator {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using i16 = std::int16_t;
using i32 = std::int32_t;
using i64 = std::int64_t;

constexpr u32 warp_size = 32;
constexpr u32 most_warps = 32;

/// A bit for each thread of a warp.
using Lanes = u32;
constexpr Lanes all_lanes = ~Lanes{0};

template <class Visit>
void for_each_lane(Lanes lanes, Visit visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(static_cast<u32>(std::countr_zero(lanes)));
}

constexpr bool has_lane(Lanes lanes, u32 lane) { return (lanes >> lane & 1) != 0; }
constexpr u64 low_bits(u64 count) { return count >= 64 ? ~u64{0} : (u64{1} << count) - 1; }
constexpr u32 round_up(u32 value, u32 step) { return (value + step - 1) / step * step; }

/// Fills what nothing has written. It is NaN in every float format, and far out of range as an index or an address.
constexpr u64 poison = 0x7fff7fff7fff7fff;

/// Something that a GPU would refuse, or that it leaves undefined, or that the emulator lacks.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

[[noreturn]] void throw_fault(fmt::string_view format, fmt::format_args arguments);

template <class... Arguments>
[[noreturn]] void fault(const char* format, Arguments... arguments) {
  throw_fault(format, fmt::make_format_args(arguments...));
}

}  // namespace maskl::emulator
