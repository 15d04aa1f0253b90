// Where each part of a plan lies. Everything here follows from shapes alone.
#pragma once

#include <cstdint>

#include "abi/launch.h"
#include "backends/cuda/codegen/program_data.hpp"
#include "backends/cuda/driver/carver.hpp"

namespace maskl::cuda {

struct TileShape {
  std::int64_t rows = 0;
  std::int64_t columns = abi::tile_keys;
};

/// What of a mask decides a plan's size.
struct MaskTraits {
  ir::Uses uses = 0;
  int query_summaries = 0;
  int key_summaries = 0;
  bool is_constant = false;
  bool is_reordered = false;
};

/// Pieces of `wanted_size` tokens, for each of the planes' sequences.
abi::Tiling tiling_of(const abi::Axis& axis, Planes planes, std::int64_t wanted_size);

abi::Grid grid_of(const abi::Batch& batch, Planes planes, TileShape tile);

/// With `for_kernel`, the plan has bits and a schedule. The caller sets its sections.
abi::Plan lay_out_plan(const abi::Batch& batch, const MaskTraits& mask, TileShape tile, bool for_kernel,
                       Carver& memory);

}  // namespace maskl::cuda
