// A table that has an axis for the query and one for the key, for one sequence and head. Reading it as any other table
// would check and multiply all of its indices for each pair.
#pragma once

#include "language/reads.cuh"

namespace maskl::device {

/// One key's entries, by query.
template <class Element>
struct TileColumn {
  u64 address;
  i64 stride_bytes;
  u32 len;  ///< 0 if any other index is out of range.

  /// The condition is hidden from the compiler, which would move all of the address's arithmetic under it.
  MASKL_INLINE float operator[](u32 row) const {
    const u64 at = address + row * stride_bytes;
    u32 bits = 0;
    if constexpr (sizeof(Element) == 2) {
      asm("{ .reg .pred p; setp.lt.u32 p, %2, %3; @p ld.global.nc.u16 %0, [%1]; }"
          : "+r"(bits)
          : "l"(at), "r"(row), "r"(len));
      return unpack<Element>(bits).x;
    } else if constexpr (sizeof(Element) == 4) {
      asm("{ .reg .pred p; setp.lt.u32 p, %2, %3; @p ld.global.nc.u32 %0, [%1]; }"
          : "+r"(bits)
          : "l"(at), "r"(row), "r"(len));
      return __uint_as_float(bits);
    } else {
      return row < len ? static_cast<float>(read(reinterpret_cast<const Element*>(at))) : 0;
    }
  }
};

template <class Element>
struct TileView {
  const Element* data;
  i64 query_stride, key_stride;
  u32 queries, keys;           ///< There are no keys if another index is out of range.
  u32 first_query, first_key;  ///< The indices of the pair that it was made for.

  /// As position_of(), for a query or a key that counts from that pair.
  MASKL_INLINE u32 row(i32 query) const { return min(first_query + query, first_query + query + queries); }
  MASKL_INLINE u32 column(i32 key) const { return min(first_key + key, first_key + key + keys); }

  MASKL_INLINE TileColumn<Element> entries(i32 key) const {
    return {opaque(reinterpret_cast<u64>(data + column(key) * key_stride)), opaque(query_stride * i64{sizeof(Element)}),
            column(key) < keys ? queries : 0};
  }
};

/// `first_row` is that of the plane that the other indices select.
template <class Element, i32 rank>
MASKL_INLINE TileView<Element> view_of(const TensorParam<Element, rank>& table, const Row<Element>& first_row,
                                       i32 query, i32 key) {
  const ParamAxis &queries = table.axes[rank - 2], &keys = table.axes[rank - 1];
  return {first_row.data, queries.stride,          keys.stride,          static_cast<u32>(queries.size),
          first_row.len,  static_cast<u32>(query), static_cast<u32>(key)};
}

}  // namespace maskl::device
