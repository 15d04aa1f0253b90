// A read whose indices a kernel is given, so that it can find the entries of many pairs at once.
#pragma once

#include "language/reads.cuh"

namespace maskl::device {

struct TableOffset {
  i64 elements;
  bool is_inside;
};

/// Of a table, or of its gradient.
template <i32 rank>
struct TableLayout {
  ParamAxis axes[rank];

  /// Only the axes whose bits are set count.
  MASKL_INLINE TableOffset offset_of(const LookupIndices<rank>& indices, u32 counted = all_lanes) const {
    TableOffset offset{0, true};
#pragma unroll
    for (i32 axis = 0; axis < rank; ++axis) {
      if ((counted >> axis & 1) == 0) continue;
      const u32 position = position_of(indices.at[axis], size(axis));
      offset.elements += position * axes[axis].stride;
      offset.is_inside &= position < size(axis);
    }
    return offset;
  }

  MASKL_INLINE u32 size(i32 axis) const { return static_cast<u32>(axes[axis].size); }

  /// With the same sizes, but for the axes whose bits are clear, which it leaves out.
  MASKL_INLINE TableLayout row_major(u32 counted = all_lanes) const {
    TableLayout packed = *this;
    i64 stride = 1;
#pragma unroll
    for (i32 axis = rank - 1; axis >= 0; --axis) {
      packed.axes[axis].stride = stride;
      if ((counted >> axis & 1) != 0) stride *= size(axis);
    }
    return packed;
  }
};

template <class Element, i32 rank>
MASKL_INLINE TableLayout<rank> layout_of(const TensorParam<Element, rank>& table) {
  TableLayout<rank> layout;
#pragma unroll
  for (i32 axis = 0; axis < rank; ++axis) layout.axes[axis] = table.axes[axis];
  return layout;
}

MASKL_INLINE u32 greatest_in_warp(u32 value) {
  if constexpr (instruction_set >= 80) {
    asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(value));
  } else {
#pragma unroll
    for (i32 step = 1; step < warp_size; step *= 2) value = max(value, __shfl_xor_sync(all_lanes, value, step));
  }
  return value;
}

/// For indices that are each a query's term plus a key's. In a warp's rectangle of pairs, an entry's offset from the
/// corner's is then its row's plus its column's, as long as no index is out of range or wraps.
template <i32 rank, u32 varying_axes>
class Separation {
 public:
  MASKL_INLINE Separation(const TableLayout<rank>& layout, const LookupIndices<rank>& corner)
      : layout_(layout), corner_(corner) {
#pragma unroll
    for (i32 axis = 0; axis < rank; ++axis) {
      const u32 index = corner.at[axis];
      rows_[axis] = columns_[axis] = {index, index};
    }
  }

  MASKL_INLINE i64 offset_of_corner() const { return layout_.offset_of(corner_).elements; }
  /// Given the indices of a pair in the first column, or in the first row. Any lane may ask for any.
  MASKL_INLINE i32 offset_of_row(const LookupIndices<rank>& indices) { return note(indices, rows_); }
  MASKL_INLINE i32 offset_of_column(const LookupIndices<rank>& indices) { return note(indices, columns_); }

  /// Called by the whole warp, once all its rows and columns have been asked for.
  MASKL_INLINE bool holds() const {
    bool is_inside = layout_.offset_of(corner_, ~varying_axes).is_inside;
    u64 span = 0;
#pragma unroll
    for (i32 axis = 0; axis < rank; ++axis) {
      if ((varying_axes >> axis & 1) == 0) continue;
      const u32 size = layout_.size(axis), corner = corner_.at[axis];
      const Range rows{~greatest_in_warp(~rows_[axis].low), greatest_in_warp(rows_[axis].high)};
      const Range& columns = columns_[axis];
      is_inside &= (max(rows.high, columns.high) < size) & (rows.low + columns.low >= corner) &
                   (rows.high + columns.high - corner < size);
      const i64 stride = layout_.axes[axis].stride;
      span += (size - 1) * static_cast<u64>(stride < 0 ? -stride : stride);
    }
    return __all_sync(all_lanes, is_inside & (span < 1U << 31)) != 0;
  }

 private:
  /// A negative index counts as a huge one.
  struct Range {
    u32 low, high;
  };

  MASKL_INLINE i32 note(const LookupIndices<rank>& indices, Range (&ranges)[rank]) const {
    u32 offset = 0;
#pragma unroll
    for (i32 axis = 0; axis < rank; ++axis) {
      if ((varying_axes >> axis & 1) == 0) continue;
      const u32 index = indices.at[axis];
      ranges[axis] = {min(ranges[axis].low, index), max(ranges[axis].high, index)};
      offset += (index - corner_.at[axis]) * static_cast<u32>(layout_.axes[axis].stride);
    }
    return static_cast<i32>(offset);
  }

  const TableLayout<rank> layout_;
  const LookupIndices<rank> corner_;
  Range rows_[rank], columns_[rank];
};

/// Score::Lookup's indices for the pair at these positions.
template <class Score>
MASKL_INLINE auto indices_at(const typename Score::Data& data, const Context& c, const typename Score::Head& head,
                             i32 q, i32 kv) {
  return Score::Lookup::indices(data, c, head, Score::query(data, c, head, q), Score::key(data, c, head, kv), kv - q);
}

/// The position of a token, or of the nearest that the sequence has.
MASKL_INLINE i32 nearest_position(const Extent& extent, i32 token) {
  return extent.offset + max(min(token, extent.len - 1), 0);
}

}  // namespace maskl::device
