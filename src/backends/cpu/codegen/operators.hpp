// The IR's operators in LLVM, as grammar/arithmetic.md defines them. A Bool is i1, a Float f32, a Double f64, and an
// Int i32 or i64.
//
// Lanes past a sequence's end hold values that no range foresaw. Their results do not matter, but whatever the operands
// are, nothing here traps or reads out of bounds.
#pragma once

#include <cstddef>
#include <span>

#include "backends/cpu/codegen/writer.hpp"
#include "backends/cpu/frame.hpp"

namespace maskl::cpu {

struct Operand {
  Reg reg;
  ir::Range range;
};

Reg minimum(Writer& out, const Reg& x, const Reg& y);
Reg maximum(Writer& out, const Reg& x, const Reg& y);
/// Brings two Ints to one width first.
Reg compare(Writer& out, ir::Op op, const Reg& x, const Reg& y);

/// An operator on Ints or Bools. It works in 32 bits if the operands are i32 and the result is `narrow`.
Reg write_int_operator(Writer& out, ir::Op op, std::span<const Operand> operands, bool narrow);
Reg write_real_operator(Writer& out, ir::Op op, std::span<const Operand> operands, bool reproducible);
/// Any operator that reads a parameter.
Reg write_read(Writer& out, const Slots& slots, const ir::Graph& graph, const ir::Node& node,
               std::span<const Operand> operands);

/// Runs the Helper in a slot on the operands, which are first converted to `kind`.
Reg call_helper(Writer& out, std::size_t slot, ir::Op op, std::span<const Operand> operands, Kind kind,
                const Reg& tensor);
/// A value of that type from its Cell, or from the low 32 bits of one.
Reg from_cell(Writer& out, const Reg& cell, ir::Type type);
Reg to_cell(Writer& out, const Reg& value);

}  // namespace maskl::cpu
