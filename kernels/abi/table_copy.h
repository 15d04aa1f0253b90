// The arguments of the kernel that copies a score's table of pairs. Host and device code share this file.
#pragma once

#include "abi/launch.h"

namespace maskl::abi {

constexpr i32 table_copy_threads = 256;
constexpr i32 most_table_axes = 6;
/// A thread writes so many bytes of one row, which is a whole sector whatever its neighbours write.
constexpr i32 table_piece_bytes = 32;

struct TableCopyArguments {
  /// Strides count elements. The axis of keys counts pieces.
  struct Axis {
    u32 size;
    i64 from_stride, to_stride;
  };
  const void* from;
  void* to;
  Axis axes[most_table_axes];  ///< Neighbouring threads go along the first.
  i32 rank;
  i32 key_axis;
  i32 keys;
  i64 key_stride;
  u32 pieces;
  i32 element_bytes;
};

}  // namespace maskl::abi
