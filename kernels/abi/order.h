// Tokens in another order than the caller's. The kernels of a reordered program count slots, and find each slot's row
// in a table. Host and device code share this file.
#pragma once

#include "abi/batch.h"

namespace maskl::abi {

/// A side's slots are a multiple of this, which whole boxes fill.
constexpr i32 slot_alignment = 128;

struct RowOrder {
  const i32* tokens = nullptr;  ///< [sequence][head][slot]: a token, or -1 for padding. Null for the caller's order.
  i32 sequence_stride = 0;
  i32 head_stride = 0;
  i32 slots = 0;
  i32 len = 0;
};

MASKL_SHARED i32 first_entry_of(const RowOrder& order, i32 b, i32 h) {
  return b * order.sequence_stride + h * order.head_stride;
}

/// Whatever the table holds, this is a token of the sequence, or -1.
MASKL_SHARED i32 token_in(const RowOrder& order, i32 b, i32 h, i32 slot) {
  if (static_cast<u32>(slot) >= static_cast<u32>(order.slots)) return -1;
  const i32 token = order.tokens[first_entry_of(order, b, h) + slot];
  return static_cast<u32>(token) < static_cast<u32>(order.len) ? token : -1;
}

/// What a tensor has in a slot without a token.
enum class Padding : i32 {
  zeros,
  infinity,  ///< Of the LSE, so that it gives no weight to any key, nor to a sink of any size.
  discarded,
};

/// A lattice's table follows one of these for every so many slots.
constexpr i32 corner_slots = 16;
struct alignas(16) BoxCorner {
  static constexpr i32 empty = -1;      ///< The box is all padding.
  static constexpr i32 scattered = -2;  ///< Its tokens are no box of the tensor.

  i32 index[3];  ///< Along each axis of its interleaved grid, outermost first. It may lie outside.
  i32 origin;    ///< That grid's first token, or one of the above.
};

MASKL_SHARED const BoxCorner* corners_of(const RowOrder& order) {
  return reinterpret_cast<const BoxCorner*>(order.tokens) - order.slots / corner_slots;
}

/// A run of rows is copied in pieces of this many, each of which is a box or an aligned part of one.
MASKL_SHARED i32 rows_of_a_copy(i32 rows, i32 box_tokens) {
  return (rows & -rows) < box_tokens ? rows & -rows : box_tokens;
}

/// Every kernel's last argument. Where the plan chooses between two programs, both are launched, and one ends at once.
struct Gate {
  const u32* is_sorted = nullptr;  ///< Null for a kernel that always runs.
  bool opens_if_sorted = false;
};

}  // namespace maskl::abi
