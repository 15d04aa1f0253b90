// Instructions in which each lane computes its own result, written as functions of one lane's values.
#pragma once

#include <type_traits>

#include "emulator/instructions/decoders.hpp"

namespace maskl::emulator {

template <class T>
T from_register(u64 bits) {
  if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<float>(static_cast<u32>(bits));
  } else if constexpr (std::is_same_v<T, double>) {
    return std::bit_cast<double>(bits);
  } else {
    return static_cast<T>(bits);
  }
}

/// A GPU's arithmetic makes only one f32 NaN.
inline u64 to_register(float value) { return value != value ? 0x7fffffff : std::bit_cast<u32>(value); }
inline u64 to_register(double value) { return std::bit_cast<u64>(value); }
template <class Integer>
u64 to_register(Integer value) {
  return static_cast<u64>(value);
}

inline u64 extended(u64 value, u32 width, bool is_signed) {
  const u64 sign = is_signed ? u64{1} << (width - 1) : 0;
  return ((value & low_bits(width)) ^ sign) - sign;
}

template <class Function, class Result, class... Values, class... Rows>
void compute_lanes(const Function& function, Result (Function::*)(Values...) const, Lanes lanes, Row& to,
                   const Rows&... sources) {
  const auto compute = [&](u32 lane) { return to_register(function(from_register<Values>(sources[lane])...)); };
  if (lanes != all_lanes) return for_each_lane(lanes, [&](u32 lane) { to[lane] = compute(lane); });
  Row results;
  for (u32 lane = 0; lane < warp_size; ++lane) results[lane] = compute(lane);
  to = results;
}

/// to = function(sources...), with each source read as the function's parameter says.
template <class Function, class... Regs>
void emit_lanewise(Statement& s, Reg to, Function function, Regs... sources) {
  s.emit([=](Warp& warp, Lanes lanes) {
    compute_lanes(function, &Function::operator(), lanes, warp[to], warp[sources]...);
  });
}

/// The same on the statement's own operands, in their order.
template <class Function>
void emit_lanewise(Statement& s, Function function) {
  if constexpr (std::is_invocable_v<Function, int>) {
    emit_lanewise(s, s[0], function, s[1]);
  } else if constexpr (std::is_invocable_v<Function, int, int>) {
    emit_lanewise(s, s[0], function, s[1], s[2]);
  } else if constexpr (std::is_invocable_v<Function, int, int, int>) {
    emit_lanewise(s, s[0], function, s[1], s[2], s[3]);
  } else {
    emit_lanewise(s, s[0], function, s[1], s[2], s[3], s[4]);
  }
}

}  // namespace maskl::emulator
