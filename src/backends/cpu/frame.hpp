// Compiled functions find all that they read in a frame: an array of 64-bit slots that the host fills.
// A large program also writes there, so a frame serves one thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "compiler/ir/interpreter.hpp"
#include "compiler/passes/pipeline.hpp"

namespace maskl::cpu {

/// A value of any type in 64 bits: an Int, a Bool as 0 or 1, or the bits of a real.
using Cell = std::int64_t;
Cell cell_of(ir::Type type, ir::Datum value);
ir::Datum datum_of(ir::Type type, Cell cell);

/// Host functions for what is not worth compiling. `values` is [operand][lane], and results replace operand 0.
using Helper = void (*)(std::int64_t op, std::int64_t lanes, void* values, const void* tensor);

/// Where each thing lies in a frame. Slot i holds Var i, for those that a sequence and a head fix.
class Slots {
 public:
  static constexpr std::size_t zero = static_cast<std::size_t>(ir::Var::Score);  ///< What a read out of range reads.
  static constexpr std::size_t exact_float_helper = zero + 1;
  static constexpr std::size_t quick_float_helper = zero + 2;
  static constexpr std::size_t box_helper = zero + 3;
  static constexpr std::size_t double_helper = zero + 4;

  /// The mask and the score number their tables apart, so each has its own frames.
  Slots(const ir::Graph& graph, const passes::Hoisted& part);

  /// A scalar's Cell, or the address of a tensor's data.
  std::size_t value(std::size_t parameter) const { return parameters_[parameter]; }
  /// The address of the Tensor itself, for helpers.
  std::size_t tensor(std::size_t parameter) const { return value(parameter) + 1; }
  std::size_t size(std::size_t parameter, std::size_t axis) const { return value(parameter) + 2 + 2 * axis; }
  std::size_t stride_bytes(std::size_t parameter, std::size_t axis) const { return size(parameter, axis) + 1; }
  /// The address of i32 counts, with a 0 in front.
  std::size_t counts(std::size_t table) const { return first_count_ + table; }
  /// The address of the entry for the sequence's first token.
  std::size_t tokens(std::size_t table) const { return first_token_ + table; }
  std::size_t end() const { return end_; }

 private:
  std::vector<std::size_t> parameters_;
  std::size_t first_count_;
  std::size_t first_token_;
  std::size_t end_;
};

using Frame = std::vector<Cell>;

/// A frame with the helpers and the arguments, of which some may be null.
Frame frame_of(const Slots& slots, const ir::Graph& graph, std::span<const Value* const> arguments);
void set_variables(Frame& frame, const ir::Point& point);

}  // namespace maskl::cpu
