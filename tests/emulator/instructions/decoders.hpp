// Each family of instructions has a decoder, which returns false if the opcode is not one of its own.
#pragma once

#include "emulator/ptx/statement.hpp"

namespace maskl::emulator {

void decode(Statement& s);

bool decode_move(Statement& s);
bool decode_comparison(Statement& s);
bool decode_conversion(Statement& s);
bool decode_float(Statement& s);
bool decode_integer(Statement& s);
bool decode_bits(Statement& s);
bool decode_access(Statement& s);
bool decode_control(Statement& s);
bool decode_collective(Statement& s);
bool decode_synchronisation(Statement& s);
bool decode_copy(Statement& s);
bool decode_matrix(Statement& s);

/// Between a register's low bits, in a float format of up to 32 bits, and f32.
void emit_widening(Statement& s, Type from, Reg to, Reg source, u32 shift);
void emit_narrowing(Statement& s, Type type, Reg to, Reg source);
/// `parts` go from the lowest bits up.
void emit_packing(Statement& s, Reg to, const std::vector<Reg>& parts, u32 part_width);
/// A direction of <cfenv>.
int take_rounding(Statement& s);
/// Subnormal f32 values become zeros.
void emit_flush(Statement& s, Reg to, Reg source);
/// Clamps an f32 to [0, 1].
void emit_saturation(Statement& s, Reg value);
/// The four warps of a warpgroup wait for one another, which orders none of their accesses.
void emit_warpgroup_meeting(Statement& s);

}  // namespace maskl::emulator
