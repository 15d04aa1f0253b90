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
struct DecodeArguments : ForwardOperands {
  Batch batch;
  DecodeList list;
  Stamp stamp;               ///< A foreign plan's list is not followed.
  i32 max_queries;           ///< Sequences with more belong to another kernel.
  i32 parts;                 ///< Of the list.
  i32 most_passing_tiles;    ///< A list of no more tiles is read without displacing what L2 holds.
  i32 row_lanes;             ///< That combine a row's columns, four each. A power of two.
  i32 partials_per_segment;  ///< For each key head.
};

}  // namespace maskl::abi
