// The arguments of the kernels that finish the gradients of a score's tables. Host and device code share this file.
#pragma once

#include "abi/backward.h"

namespace maskl::abi {

enum class GradientType : i32 { f32, f16, bf16 };

struct RoundingArguments {
  const float* floats;  ///< [part][count]
  ExactSums exact;      ///< From this gradient's first sum on.
  i64 count;
  i32 parts;
  GradientType type = GradientType::f32;
  void* rounded = nullptr;
};

/// A warp of the table kernel takes so many queries by so many keys at a time.
constexpr i32 square_tokens = 32;
constexpr i32 table_step_bytes = 48;

/// Bounds on the sequences and heads that read a plane of a table. Each is a maximum, and all zeros mean none.
struct PlaneReaders {
  i32 end_b, end_h;
  i32 first_b_from_end, first_h_from_end;
  i32 wraps;  ///< Whether a query's or a key's index may be negative.
};

/// A block takes a run of the tiles in one row of one plane, for one part of their readers. The tiles of a gradient
/// that is stored are the table's own. Those of one that is scattered are a sequence's, and its planes are heads.
struct TableArguments {
  Tiling rows;
  i32 planes;
  i32 runs, run_tiles;
  i32 parts;
  // For a gradient that is stored.
  PlaneReaders* readers;  ///< [plane]
  void* gradient;         ///< [part], each row-major.
  i64 part_elements;
  bool is_narrow;  ///< It has the table's type, and not f32.
  // For one that is scattered: whether all of them read the same entries, so that one tile sums them.
  bool shares_sequences, shares_heads;
};

}  // namespace maskl::abi
