// Tokens laid out box by box. Host and device code share this file, and compiler/schedule/reorder.cpp says the same
// in IR.
#pragma once

#include "abi/batch.h"

namespace maskl::abi {

constexpr i32 lattice_axes = 3;
/// A side's slots are a multiple of this, which whole boxes fill.
constexpr i32 slot_alignment = 128;

/// It is cut into `dilation` interleaved axes, and each of those into `boxes` runs of 2^box_shift coordinates.
struct LatticeAxis {
  i32 side;
  i32 dilation;
  i32 box_shift;
  i32 boxes;
};

/// The queries or the keys of a sequence: `lead` loose tokens, a grid in raster order, and more loose tokens. Their
/// slots hold the boxes of each interleaved grid in turn, then the loose tokens, and then padding.
struct Lattice {
  LatticeAxis axes[lattice_axes];  ///< Outermost first.
  i32 lead;
  i32 len;
  i32 slots;
};

/// The token in a slot, or -1 for padding.
MASKL_SHARED i32 token_in(const Lattice& lattice, i32 slot) {
  i32 rest = slot;
  i32 index[lattice_axes]{};
  for (i32 a = lattice_axes - 1; a >= 0; --a) {
    index[a] = rest & ((1 << lattice.axes[a].box_shift) - 1);
    rest >>= lattice.axes[a].box_shift;
  }
  for (i32 a = lattice_axes - 1; a >= 0; --a) {
    index[a] += rest % lattice.axes[a].boxes << lattice.axes[a].box_shift;
    rest /= lattice.axes[a].boxes;
  }
  i32 token = lattice.lead;
  i32 grid_tokens = 1;
  i32 grid_slots = 1;
  bool is_inside = true;
  for (i32 a = lattice_axes - 1; a >= 0; --a) {
    const LatticeAxis& axis = lattice.axes[a];
    const i32 coordinate = index[a] * axis.dilation + rest % axis.dilation;
    rest /= axis.dilation;
    is_inside = is_inside && coordinate < axis.side;
    token += coordinate * grid_tokens;
    grid_tokens *= axis.side;
    grid_slots *= (axis.boxes << axis.box_shift) * axis.dilation;
  }
  if (slot < grid_slots) return is_inside ? token : -1;
  const i32 loose = slot - grid_slots;
  if (loose < lattice.lead) return loose;
  return loose + grid_tokens < lattice.len ? loose + grid_tokens : -1;
}

/// Copies a tensor to or from a contiguous [sequences, heads, slots, units]. Strides count units.
struct PermuteArguments {
  Lattice lattice;
  void* tokens;
  i64 sequence_stride, head_stride, row_stride, unit_stride;
  void* slots;
  i32 sequences;
  i32 heads;
  i32 units;       ///< Of a row.
  i32 unit_bytes;  ///< 1, 2, 4 or 16.
  u32 padding;     ///< What each word of a slot without a token gets.
  bool to_slots;
};

}  // namespace maskl::abi
