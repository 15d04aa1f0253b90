// Describes Q, K, V and the output to TMA.
#pragma once

#include "abi/launch.h"
#include "runtime/call.hpp"

namespace maskl::cuda {

struct MapShape {
  int dim;
  int heads;
  int box_rows;
  int box_heads = 1;
  int element_bytes = 2;
};

/// Without the rows past the axis's bound, so that they load as zeros.
inline runtime::Rows clipped(runtime::Rows tensor, const abi::Axis& axis) {
  if (axis.starts == nullptr && axis.max_len < tensor.row_count) tensor.row_count = axis.max_len;
  return tensor;
}

/// In boxes 128 bytes wide, with the 128-byte swizzle. The tensor has passed through Staging. One that is ordered by a
/// lattice gets the map that hopper/ordered_tiles.cuh needs.
abi::TensorMap tensor_map_of(const runtime::Rows& tensor, const MapShape& shape);

}  // namespace maskl::cuda
