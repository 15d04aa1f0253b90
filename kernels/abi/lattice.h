// Tokens laid out box by box. Host and device code share this file.
#pragma once

#include "abi/order.h"

namespace maskl::abi {

constexpr i32 lattice_axes = 3;

/// It is cut into `dilation` interleaved axes, and each of those into `boxes` runs of 2^box_shift indices, of which the
/// first starts `phase` before the axis does.
struct LatticeAxis {
  i32 side;
  i32 dilation;
  i32 box_shift;
  i32 boxes;
  i32 phase;
};

/// The queries or the keys of a sequence: `lead` loose tokens, a grid in raster order, and more loose tokens. Their
/// slots hold the boxes of each interleaved grid in turn, then the loose tokens, and then padding. Global tokens leave
/// their boxes for that padding, as far as it goes.
struct Lattice {
  LatticeAxis axes[lattice_axes];  ///< Outermost first.
  i32 lead;
  i32 len;
  i32 slots;
};

MASKL_SHARED i32 tokens_in_grid(const Lattice& lattice) {
  return lattice.axes[0].side * lattice.axes[1].side * lattice.axes[2].side;
}

MASKL_SHARED i32 slots_in_boxes(const Lattice& lattice) {
  i32 slots = 1;
  for (const LatticeAxis& axis : lattice.axes) slots *= (axis.boxes << axis.box_shift) * axis.dilation;
  return slots;
}

MASKL_SHARED i32 first_spare_slot(const Lattice& lattice) {
  return slots_in_boxes(lattice) + lattice.len - tokens_in_grid(lattice);
}

struct SlotContents {
  i32 token;  ///< Or -1 for padding.
  BoxCorner corner;
};

MASKL_SHARED SlotContents contents_of(const Lattice& lattice, i32 slot, bool has_global_tokens) {
  const i32 loose = slot - slots_in_boxes(lattice);
  if (slot >= first_spare_slot(lattice)) return {-1, {{}, has_global_tokens ? BoxCorner::scattered : BoxCorner::empty}};
  if (loose >= 0) return {loose < lattice.lead ? loose : loose + tokens_in_grid(lattice), {{}, BoxCorner::scattered}};

  BoxCorner corner{{}, lattice.lead};
  i32 rest = slot;
  for (i32 a = lattice_axes - 1; a >= 0; --a) {
    corner.index[a] = rest & ((1 << lattice.axes[a].box_shift) - 1);
    rest >>= lattice.axes[a].box_shift;
  }
  i32 box_starts[lattice_axes]{};
  for (i32 a = lattice_axes - 1; a >= 0; --a) {
    const LatticeAxis& axis = lattice.axes[a];
    box_starts[a] = (rest % axis.boxes << axis.box_shift) - axis.phase;
    corner.index[a] += box_starts[a];
    rest /= axis.boxes;
  }
  i64 token = lattice.lead;
  i32 stride = 1;
  bool is_inside = true;
  bool is_box = true;
  for (i32 a = lattice_axes - 1; a >= 0; --a) {
    const LatticeAxis& axis = lattice.axes[a];
    const i32 residue = rest % axis.dilation;
    const i64 coordinate = static_cast<i64>(corner.index[a]) * axis.dilation + residue;
    rest /= axis.dilation;
    is_inside = is_inside && coordinate >= 0 && coordinate < axis.side;
    // TMA knows the shortest of the interleaved axes.
    if (residue < axis.side % axis.dilation && box_starts[a] + (1 << axis.box_shift) > axis.side / axis.dilation)
      is_box = false;
    token += coordinate * stride;
    corner.origin += residue * stride;
    stride *= axis.side;
  }
  if (!is_box) corner.origin = BoxCorner::scattered;
  return {is_inside ? static_cast<i32>(token) : -1, corner};
}

}  // namespace maskl::abi
