// Tiles in shared memory, and the copies that fill them.
#pragma once

#include "ptx/cp_async.cuh"

namespace maskl::device {

/// Rows are filled with zeros to a whole number of products, two chunks deep or more. One chunk beyond that makes the
/// pitch an odd number of chunks, which puts eight rows in different banks.
template <class Held, i32 rows, i32 used_columns>
struct alignas(chunk_bytes) SharedTile {
  using Element = Held;
  static constexpr i32 chunk_columns = chunk_bytes / sizeof(Element);
  static constexpr i32 columns = padded_columns(used_columns, sizeof(Element));
  static constexpr i32 pitch = columns + chunk_columns;

  Element at[rows][pitch];
};

/// dynamic_shared(), with the address held in a register. From sm_90, ptxas would otherwise work it out from a slow
/// special register after each barrier.
template <class Storage, u32 bytes>
MASKL_INLINE Storage& pinned_shared() {
  return *static_cast<Storage*>(__cvta_shared_to_generic(uniform(shared_address(&dynamic_shared<Storage, bytes>()))));
}

/// A row in global memory. One that does not exist is not read, and copies as zeros.
template <class Stored>
struct SourceRow {
  const Stored* data;
  bool exists;
};

/// Eight lanes share a row, so a warp copies four rows at once.
constexpr i32 lanes_per_row = 8;
MASKL_INLINE i32 row_of_lane() { return lane_index() / lanes_per_row; }

/// A warp fills `rows` rows from `first_row` on. source(i) is row i + row_of_lane(), whose first `used_columns` exist.
template <i32 rows, class Tile, class Source>
MASKL_INLINE void copy_rows(Tile& tile, i32 first_row, i32 used_columns, Source source) {
  constexpr i32 rows_at_once = warp_size / lanes_per_row;
  constexpr i32 columns_at_once = lanes_per_row * Tile::chunk_columns;
  static_assert(rows % rows_at_once == 0);
  // Otherwise what follows from the lane is worked out before the caller's loop, and holds registers throughout it.
  u32 lane[1] = {threadIdx.x};
  pin(lane);
  const i32 my_column = lane[0] % lanes_per_row * Tile::chunk_columns;
  auto* const to = &tile.at[first_row + row_of_lane()][my_column];
#pragma unroll
  for (i32 base = 0; base < rows; base += rows_at_once) {
    const auto from = source(base);
    const auto* const mine = from.data + static_cast<u32>(my_column);
#pragma unroll
    for (i32 first = 0; first < Tile::columns; first += columns_at_once) {
      const i32 column = first + my_column;
      const bool is_used = first + columns_at_once <= used_columns || column < used_columns;
      if (first + columns_at_once <= Tile::columns || column < Tile::columns) {
        copy_chunk(to + (base * Tile::pitch + first), mine + first, from.exists && is_used);
      }
    }
  }
}

/// The source for a tensor's rows from `first` on, counted from the row at `origin`. Those below `end` exist.
template <class Stored>
MASKL_INLINE auto rows_from(const Stored* origin, const Strided& tensor, i32 first, i32 end) {
  const u32 mine = first + row_of_lane();
  const u64 row_bytes = tensor.row_stride * sizeof(Stored);
  const u64 address = reinterpret_cast<u64>(origin) + mine * row_bytes;
  const i32 existing = end - mine;
  return [=](i32 row) {
    return SourceRow<Stored>{reinterpret_cast<const Stored*>(address + row * row_bytes), row < existing};
  };
}

/// The same for ordered rows, of which `existing` follow `at`.
template <class Stored>
MASKL_INLINE auto ordered_rows_from(const Strided& tensor, Corner at, i32 existing) {
  return [&tensor, at, existing](i32 row) {
    return SourceRow<Stored>{row_of<Stored>(tensor, at, row + row_of_lane()), row + row_of_lane() < existing};
  };
}

/// The source for rows that the lanes from `first_lane` on have found, one each. Null is a row that does not exist.
template <class Stored>
MASKL_INLINE auto rows_found(const Stored* mine, i32 first_lane = 0) {
  return [=](i32 row) {
    const u64 address = __shfl_sync(all_lanes, reinterpret_cast<u64>(mine), first_lane + row + row_of_lane());
    return SourceRow<Stored>{reinterpret_cast<const Stored*>(address), address != 0};
  };
}

}  // namespace maskl::device
