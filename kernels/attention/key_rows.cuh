// Where a sequence's keys lie in k and v: the one source of rows for every kernel that reads them.
#pragma once

#include "ptx/common.cuh"

namespace maskl::device {

/// Only `outer` depends on the page table, so that read need not be waited for until it is used.
struct KeyRow {
  i32 outer;  ///< The sequence, or the page. A paged key past its sequence's end has -1.
  i32 row;
};

template <bool paged>
struct KeyRows {
  const Pages& pages;
  const Axis& axis;

  /// `key` counts from the start of sequence b, whose keys are `keys`.
  MASKL_INLINE KeyRow find(i32 b, const Extent& keys, i32 key) const {
    if constexpr (paged) {
      const u32 size = pages.page_size;
      const u32 index = (size & (size - 1)) == 0 ? key >> highest_bit(size) : key / size;
      const i32* entry = pages.data + b * pages.sequence_stride + index * pages.page_stride;
      return {key < keys.len ? __ldg(entry) : -1, key - static_cast<i32>(index * size)};
    } else {
      const Corner at = corner_of(axis, keys, b, 0, key);
      return {at.outer, at.row};
    }
  }

  /// Null for a page out of range.
  template <class Stored>
  MASKL_INLINE const Stored* address(const Strided& tensor, KeyRow key, i32 kv_head) const {
    const Stored* found = row_of<Stored>(tensor, key.outer, kv_head, key.row);
    return !paged || static_cast<u32>(key.outer) < pages.page_count ? found : nullptr;
  }
};

}  // namespace maskl::device
