// What all device code uses: tensors, and the place of a pair in its batch.
#pragma once

#include "ptx/elements.cuh"

namespace maskl::device {

MASKL_INLINE float value_for(const PerHead& values, i32 head) {
  return values.data != nullptr ? values.data[head * values.stride] : values.value;
}

template <class T>
MASKL_INLINE T* row_of(const Strided& tensor, i32 outer, i32 head, i32 row) {
  return static_cast<T*>(tensor.data) + outer * tensor.outer_stride + head * tensor.head_stride +
         row * tensor.row_stride;
}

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
