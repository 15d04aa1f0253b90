// A kernel and the functions that it calls, decoded and ready to run.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "emulator/machine/base.hpp"

namespace maskl::emulator {

class Warp;

/// Every operand is a register of 64 bits in each lane, constants included. Readers ignore the bits above their type.
enum class Reg : u32 {};

/// The first registers, in this order.
constexpr std::array<std::string_view, 16> special_registers{
    "%tid.x",   "%tid.y",    "%tid.z",    "%ntid.x",   "%ntid.y", "%ntid.z",      "%ctaid.x",     "%ctaid.y",
    "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z", "%laneid", "%lanemask_lt", "%lanemask_le", "%clock64"};
constexpr Reg clock_register{special_registers.size() - 1};
constexpr Reg carry_register{special_registers.size()};
constexpr Reg sink_register{special_registers.size() + 1};
constexpr u32 fixed_registers = special_registers.size() + 2;

/// The place in the code of a thread that has exited.
constexpr u32 exited = ~u32{0};

struct Operation {
  virtual ~Operation() = default;
  virtual void run(Warp& warp, Lanes lanes) const = 0;
};

struct Instruction {
  std::unique_ptr<Operation> operation;
  std::optional<Reg> guard;
  bool guard_is_negated = false;
  std::optional<Reg> members;  ///< The lanes that must all be here before any goes on.
  std::string_view text;
};

struct Span {
  u64 address;
  u32 bytes;
};

struct Kernel {
  std::string name;
  std::string_view source;
  std::vector<Instruction> code;
  std::vector<u32> labels;
  u32 registers = fixed_registers;
  std::vector<std::pair<Reg, u64>> constants;
  std::vector<Span> parameters;
  u32 parameter_bytes = 0;
  u32 local_bytes = 0;
  u32 static_shared_bytes = 0;  ///< With the padding before the dynamic part.
  u32 most_threads = most_warps * warp_size;
  u32 least_blocks = 1;

  /// The instruction's line number and text.
  std::string describe(u32 place) const;
};

}  // namespace maskl::emulator
