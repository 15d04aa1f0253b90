// The language's reads of parameters and tables. No index, however wrong, touches memory outside its tensor.
#pragma once

#include "language/arithmetic.cuh"

namespace maskl::device {

/// A stored bool: any byte but 0 is true.
struct Flag {
  unsigned char byte;
};

/// A host scalar comes rounded as well, so that a score in floats reads it as a constant of the launch.
struct HostReal {
  double wide;
  float narrow;
};

MASKL_INLINE bool read(const Flag* at) { return __ldg(&at->byte) != 0; }
MASKL_INLINE i32 read(const unsigned char* at) { return __ldg(at); }
MASKL_INLINE i32 read(const signed char* at) { return __ldg(at); }
MASKL_INLINE i32 read(const short* at) { return __ldg(at); }
MASKL_INLINE i32 read(const i32* at) { return __ldg(at); }
MASKL_INLINE i64 read(const i64* at) { return __ldg(at); }
MASKL_INLINE float read(const float* at) { return __ldg(at); }
MASKL_INLINE double read(const double* at) { return __ldg(at); }
MASKL_INLINE float read(const BF16* at) { return __uint_as_float(static_cast<u32>(__ldg(&at->bits)) << 16); }
MASKL_INLINE float read(const F16* at) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(__ldg(&at->bits)));
  return value;
}

/// Where an index falls on an axis: at or past `size` if it is out of range. An unsigned index cannot need wrapping.
MASKL_INLINE u32 position_of(u32 index, u32) { return index; }
MASKL_INLINE u32 position_of(i32 index, u32 size) { return static_cast<u32>(index) + (index < 0 ? size : 0); }
MASKL_INLINE u32 position_of(i64 index, u32 size) {
  return index == static_cast<i32>(index) ? position_of(static_cast<i32>(index), size) : size;
}

template <i32 rank>
struct LookupIndices {
  i32 at[rank];
};

/// One that 32 bits do not hold stays out of range.
MASKL_INLINE i32 narrow_index(i32 index) { return index; }
MASKL_INLINE i32 narrow_index(i64 index) {
  return index == static_cast<i32>(index) ? static_cast<i32>(index) : -0x7fffffff - 1;
}

/// Hides how a 64-bit value was made, so that the compiler does not rearrange that into more instructions.
template <class Wide>
MASKL_INLINE Wide opaque(Wide value) {
  asm("" : "+l"(value));
  return value;
}

/// A tensor's last axis. One that is out of range is empty.
template <class Element>
struct Row {
  const Element* data;
  i64 stride_bytes;
  u32 len;

  template <i32 rank>
  MASKL_INLINE explicit Row(const TensorParam<Element, rank>& tensor)
      : data(tensor.data),
        stride_bytes(opaque(tensor.axes[rank - 1].stride * static_cast<i64>(sizeof(Element)))),
        len(static_cast<u32>(tensor.axes[rank - 1].size)) {}

  /// Applies the index of one of the other axes.
  template <class Index>
  MASKL_INLINE void descend(const ParamAxis& axis, Index index) {
    const u32 position = position_of(index, static_cast<u32>(axis.size));
    data += position * axis.stride;
    if (position >= static_cast<u32>(axis.size)) len = 0;
  }

  MASKL_INLINE auto operator[](u32 i) const {
    return read(reinterpret_cast<const Element*>(reinterpret_cast<const char*>(data) + i * stride_bytes));
  }
};

template <class Element, i32 rank, class... Index>
MASKL_INLINE Row<Element> row(const TensorParam<Element, rank>& tensor, Index... indices) {
  static_assert(sizeof...(indices) == rank - 1);
  Row<Element> found(tensor);
  [[maybe_unused]] i32 axis = 0;
  (found.descend(tensor.axes[axis++], indices), ...);
  return found;
}

template <class Index>
MASKL_INLINE bool is_on(const ParamAxis& axis, Index index) {
  return position_of(index, static_cast<u32>(axis.size)) < static_cast<u32>(axis.size);
}

/// The size of the axis that follows those indices.
template <class Element, i32 rank, class... Index>
MASKL_INLINE i32 axis_size(const TensorParam<Element, rank>& tensor, Index... indices) {
  bool is_inside = true;
  [[maybe_unused]] i32 axis = 0;
  ((is_inside &= is_on(tensor.axes[axis++], indices)), ...);
  return is_inside ? static_cast<i32>(tensor.axes[sizeof...(indices)].size) : 0;
}

/// Stands in for the first entry of an empty row.
__device__ const u64 any_entry = 0;

/// The load is unconditional. Otherwise pairs that make the same one would not share it, and the compiler would move
/// the row's address under the condition too, and work it out again for each.
template <class Element, class Index>
MASKL_INLINE auto at(Row<Element> entries, Index index) {
  const u32 position = position_of(index, entries.len);
  const bool is_inside = position < entries.len;
  entries.data = opaque(entries.len > 0 ? entries.data : reinterpret_cast<const Element*>(&any_entry));
  const auto value = entries[is_inside ? position : 0];
  return is_inside ? value : decltype(value){};
}

/// With the axes of queries and keys last.
template <i32 query_axis, i32 key_axis, class Element, i32 rank>
MASKL_INLINE TensorParam<Element, rank> by_planes(const TensorParam<Element, rank>& table) {
  TensorParam<Element, rank> moved{table.data};
#pragma unroll
  for (i32 axis = 0; axis < rank; ++axis) {
    const i32 other = axis - (axis > query_axis ? 1 : 0) - (axis > key_axis ? 1 : 0);
    moved.axes[axis == query_axis ? rank - 2 : (axis == key_axis ? rank - 1 : other)] = table.axes[axis];
  }
  return moved;
}

/// For a tensor map that counts columns in two bytes, and has a head for every 16 bytes of the table. `first_row` is
/// that of the plane which holds the entry at `row` and `column`.
template <class Element, i32 rank>
MASKL_INLINE Corner corner_in_table(const TensorParam<Element, rank>& table, Row<Element> first_row, i32 row,
                                    i32 column) {
  constexpr i32 size = sizeof(Element);
  return {column * (size / 2), row,
          first_row.len > 0 ? static_cast<i32>((first_row.data - table.data) * size / 16) : -1, 0};
}

template <class Element, class Int>
MASKL_INLINE i32 segment(const Row<Element>& offsets, Int position) {
  u32 low = 0;
  for (u32 high = offsets.len; low < high;) {
    const u32 middle = (low + high) / 2;
    if (offsets[middle] <= position) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return static_cast<i32>(low) - 1;
}

template <class Element, class Value>
MASKL_INLINE bool contains(const Row<Element>& entries, Value value) {
  bool found = false;
#pragma unroll 4
  for (u32 i = 0; i < entries.len; ++i) found |= entries[i] == value;
  return found;
}

template <class T>
MASKL_INLINE T* table_row(const Table<T>& table, const Context& c) {
  return table.data + c.b * table.sequence_stride + c.h * table.head_stride;
}

template <class Int>
MASKL_INLINE i32 prefix(const Table<i32>& counts, const Context& c, Int i) {
  return i < 0 || counts.len == 0 ? 0 : table_row(counts, c)[min(static_cast<i64>(i), counts.len - 1)];
}

/// Tiles overhang their sequence, so the position is clamped. Each table has one entry to spare for an empty one.
template <class T>
MASKL_INLINE T& token(const Table<T>& table, const Context& c, const Extent& extent, i32 position) {
  return table_row(table, c)[extent.start + max(min(position - extent.offset, extent.len - 1), 0)];
}

}  // namespace maskl::device
