// How the kernels of a reordered program reach the rows of one of the caller's tensors.
#pragma once

#include "abi/lattice.h"

namespace maskl::runtime {

struct TensorOrder {
  abi::RowOrder rows;
  abi::Padding padding = abi::Padding::zeros;
  const abi::Lattice* boxes = nullptr;  ///< Null for groups, and for a tensor that spans more than TMA can count.
};

inline int box_tokens_of(const TensorOrder& order) {
  if (order.boxes == nullptr) return 0;
  int bits = 0;
  for (const abi::LatticeAxis& axis : order.boxes->axes) bits += axis.box_shift;
  return 1 << bits;
}

}  // namespace maskl::runtime
