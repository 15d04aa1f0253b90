// Copies a table of pairs with any strides to one whose rows of keys are contiguous and aligned.
#pragma once

#include "abi/table_copy.h"
#include "ptx/common.cuh"

namespace maskl::device {

template <class Bits>
MASKL_INLINE void copy_piece(const TableCopyArguments& args, u32 piece) {
  constexpr i32 piece_keys = table_piece_bytes / sizeof(Bits), piece_words = table_piece_bytes / sizeof(u32);
  constexpr i32 word_keys = piece_keys / piece_words;
  const auto* from = static_cast<const Bits*>(args.from);
  auto* to = static_cast<Bits*>(args.to);
  i32 keys = 0;
#pragma unroll 1
  for (i32 axis = 0; axis < args.rank; ++axis) {
    const u32 index = piece % args.axes[axis].size;
    piece /= args.axes[axis].size;
    from += index * args.axes[axis].from_stride;
    to += index * args.axes[axis].to_stride;
    if (axis == args.key_axis) keys = args.keys - static_cast<i32>(index) * piece_keys;
  }
  u32 words[piece_words] = {};
#pragma unroll
  for (i32 key = 0; key < piece_keys; ++key) {
    const u32 bits = __ldg(from + min(key, keys - 1) * args.key_stride);
    words[key / word_keys] |= bits << key % word_keys * 16;
  }
#pragma unroll
  for (i32 i = 0; i < 2; ++i)
    reinterpret_cast<uint4*>(to)[i] = {words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
}

/// A row's padding repeats its last entry.
MASKL_INLINE void copy_table_kernel(const TableCopyArguments& args) {
  const u32 piece = blockIdx.x * table_copy_threads + threadIdx.x;
  if (piece >= args.pieces) return;
  if (args.element_bytes == 2) copy_piece<unsigned short>(args, piece);
  if (args.element_bytes == 4) copy_piece<u32>(args, piece);
}

}  // namespace maskl::device
