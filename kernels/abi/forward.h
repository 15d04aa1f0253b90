// The forward kernels' arguments. Host and device code share this file.
#pragma once

#include "abi/launch.h"

namespace maskl::abi {

/// What the forward and the decoding kernel both take.
struct ForwardOperands {
  Strided q, k, v;
  Results results;
  Pages pages;
  PerHead k_scale, v_scale;
  Dropout dropout;
  float scale;
};

struct ForwardArguments : ForwardOperands {
  TensorMap q_map, k_map, v_map, out_map;  ///< For the Hopper kernel.
  Plan plan;
  Work work;
  i32 box_keys;  ///< Keys that one copy moves: a tile, or less if pages cut it.
};

}  // namespace maskl::abi
