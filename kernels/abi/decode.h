// The decoding kernels' arguments. Host and device code share this file.
#pragma once

#include "abi/forward.h"

namespace maskl::abi {

struct alignas(8) DecodeTile {
  i32 b;
  i32 key_and_full;  ///< The tile's first key, plus 1 if every row keeps all its keys.
};

/// The kept tiles of the sequences that are decoded.
struct DecodeList {
  DecodeTile* tiles;
  i32* tiles_before;  ///< [sequences + 1]
};

constexpr i32 combining_warps = 4;
/// The partial results that a lane of the combining kernel reads at once.
constexpr i32 partials_in_flight = 5;

/// The sum of a partial result's weights, which are relative to the logit `top`.
struct alignas(8) PartialWeight {
  float top;
  float total;
};

struct DecodeArguments : ForwardOperands {
  Batch batch;
  DecodeList list;
  i32 parts;  ///< Of the list, or with batch_invariant of each sequence.
  bool batch_invariant;
  i32 most_passing_tiles;          ///< A list of no more tiles is read without displacing what L2 holds.
  i32 row_lanes;                   ///< That combine a row's columns, four each. A power of two.
  i32 partials_per_segment;        ///< For each key head.
  PartialWeight* partial_weights;  ///< [partial], in the order of decode/partials.cuh
  float* partial_values;           ///< [partial][dim]
};

}  // namespace maskl::abi
