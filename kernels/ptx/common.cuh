// What all device code uses: tensors, and the place of a pair in its batch.
#pragma once

#include "ptx/elements.cuh"

namespace maskl::device {

MASKL_INLINE float value_for(const Scales& scales, i32 b, i32 kv_head) {
  return scales.data != nullptr ? scales.data[b * scales.sequence_stride + kv_head * scales.head_stride] : scales.value;
}

/// What products of queries and keys are multiplied by.
template <class Operands>
MASKL_INLINE float product_scale(const Operands& args, i32 b, i32 kv_head) {
  return args.scale * value_for(args.q_scale, b, kv_head) * value_for(args.k_scale, b, kv_head);
}

MASKL_INLINE float value_for(const Sinks& sinks, i32 head) {
  if (sinks.data == nullptr) return -infinity();
  const i64 index = head * sinks.stride;
  if (sinks.element_bytes == sizeof(float)) return static_cast<const float*>(sinks.data)[index];
  if (sinks.element_bytes == sizeof(double)) return static_cast<float>(static_cast<const double*>(sinks.data)[index]);
  const unsigned short bits = static_cast<const unsigned short*>(sinks.data)[index];
  return sinks.is_bf16 ? to_float(BF16{bits}) : to_float(F16{bits});
}

/// Whether this is a module of a reordered program. Its rows are slots, and neighbours need not lie a stride apart.
#ifdef MASKL_ORDERED_ROWS
constexpr bool rows_are_ordered = true;

constexpr i32 widest_row = 576 * sizeof(float) / sizeof(uint4);
__device__ uint4 row_of_zeros[widest_row], discarded_row[widest_row];
__device__ u32 bits_of_infinity = 0x7f800000;

MASKL_INLINE void* row_of_padding(Padding padding) {
  if (padding == Padding::infinity) return &bits_of_infinity;
  return padding == Padding::zeros ? row_of_zeros : discarded_row;
}
#else
constexpr bool rows_are_ordered = false;
#endif

template <class T>
MASKL_INLINE T* row_of(const Strided& tensor, i32 outer, i32 head, i32 row) {
#ifdef MASKL_ORDERED_ROWS
  if (tensor.order.tokens != nullptr) {
    row = token_in(tensor.order, outer, head, row);
    if (row < 0) return static_cast<T*>(row_of_padding(tensor.padding));
  }
#endif
  return static_cast<T*>(tensor.data) + outer * tensor.outer_stride + head * tensor.head_stride +
         row * tensor.row_stride;
}

MASKL_INLINE void prefetch_line(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

/// Where a box starts in a tensor.
struct Corner {
  i32 column;
  i32 row;
  i32 head;
  i32 outer;
};

/// A packed tensor has one outer entry, whose rows are all the tokens.
MASKL_INLINE Corner corner_of(const Axis& axis, const Extent& extent, i32 b, i32 head, i32 row) {
  return {0, extent.start + row, head, axis.starts != nullptr ? 0 : b};
}

template <class T>
MASKL_INLINE T* row_of(const Strided& tensor, Corner at, i32 row) {
  return row_of<T>(tensor, at.outer, at.head, at.row + row) + at.column;
}

/// Values too wide for one block's registers are cut into parts, and blockIdx.y picks one.
template <class Config>
MASKL_INLINE i32 first_value_column() {
  return Config::value_part == Config::value_dim ? 0 : static_cast<i32>(blockIdx.y) * Config::value_part;
}
template <class Config>
MASKL_INLINE i32 used_value_columns() {
  return least(Config::value_part, Config::value_dim - first_value_column<Config>());
}

/// The sequence and head for which generated code is evaluated.
struct Context {
  i32 b;
  i32 h;
  Sequence sequence;
  i32 heads;
  i32 kv_heads;
};

MASKL_INLINE Context context_of(const Batch& batch, i32 b, i32 h, const Sequence& sequence) {
  return {b, h, sequence, batch.heads, batch.kv_heads};
}

/// The positions at a tile's ends, inclusive.
struct Interval {
  i32 first;
  i32 last;
};

/// What a mask's bounds say of a tile.
struct Proof {
  bool may_keep;
  bool must_keep;
};

}  // namespace maskl::device
