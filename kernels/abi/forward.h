// The forward kernels' arguments. Host and device code share this file.
#pragma once

#include "abi/launch.h"

namespace maskl::abi {

/// The partial results that a lane of a combining kernel reads at once.
constexpr i32 partials_in_flight = 5;

/// The sum of a partial result's weights, which are relative to the logit `top`.
struct alignas(8) PartialWeight {
  float top;
  float total;
};

/// The results of rows whose keys are split, before they are combined.
struct Partials {
  PartialWeight* weights;  ///< [partial]
  float* values;           ///< [partial][value dim]
};

/// What the forward and the decoding kernel both take.
struct ForwardOperands {
  Strided q, k, v;
  Results results;
  Pages pages;
  Scales q_scale, k_scale, v_scale;
  Dropout dropout;
  float scale;
  Partials partials;
  Strided q_tail;  ///< Unless its data is null, q's columns from the values' dim on.
};

struct ForwardArguments : ForwardOperands {
  TensorMap q_map, k_map, v_map, out_map, table_map;  ///< For the Hopper kernel.
  Plan plan;
  Work work;
  i32 box_keys;         ///< Keys that one copy moves: a tile, or less if pages cut it. 1 means cp.async, not TMA.
  bool pools_are_near;  ///< No row of a head of k or v lies 2^32 chunks of 16 bytes past its first.
  bool streams_table;   ///< The score's table is too large to stay in L2.
  bool batch_invariant;
};

constexpr i32 splitting_threads = 1024;
constexpr i32 part_combining_threads = 512;

/// What the plan weighs when it splits rows, in the time that one tile takes.
struct SplitCosts {
  i32 copies;  ///< Items for each row.
  i32 blocks;  ///< That run at once.
  float item;
  float part;       ///< Storing a partial result, and reading it again.
  float combining;  ///< Once, if anything is split.
};

}  // namespace maskl::abi
