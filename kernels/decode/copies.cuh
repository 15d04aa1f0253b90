// How the decoding kernel finds keys and values, and copies them to shared memory.
#pragma once

#include "abi/decode.h"
#include "portable/tile.cuh"
#include "ptx/async.cuh"
#include "ptx/mma.cuh"

namespace maskl::device {

/// The keys or the values of a step, with rows filled as a SharedTile's are. Copies to padded rows ask L2 for half as
/// much again, so rows of whole lines have their chunks permuted instead.
template <class Config, i32 rows, i32 used_columns>
struct StepTile {
  using Stored = typename Config::Stored;
  static constexpr i32 chunk_columns = chunk_bytes / sizeof(Stored);
  static constexpr i32 columns = padded_columns(used_columns, sizeof(Stored));
  static constexpr i32 chunks = columns / chunk_columns;
  /// Plain multiply-adds read single elements, whose permuted addresses would cost too many registers.
  static constexpr bool is_swizzled = has_tensor_cores<typename Config::Element> && chunks % slab_chunks == 0;
  static constexpr i32 pitch = is_swizzled ? columns : columns + chunk_columns;

  alignas(is_swizzled ? slab_row_bytes : chunk_bytes) Stored at[rows][pitch];

  /// Where a column lies within its row.
  static MASKL_INLINE u32 place_of(u32 row, u32 column) {
    return is_swizzled ? column ^ row % slab_chunks * chunk_columns : column;
  }
  /// Of chunk `mine + common`, which share no bit. `mine` is below 8, and `common` is best a constant.
  MASKL_INLINE u32 address(u32 row, u32 mine, u32 common) const {
    const u32 first = shared_address(at[row] + place_of(row, mine * chunk_columns));
    const u32 permuted = is_swizzled ? common % slab_chunks : 0;
    return (first ^ permuted * chunk_bytes) + (common - permuted) * chunk_bytes;
  }
};

/// Lines that are read to be evicted first replace each other, and so spare L2 writing back what else it holds. But
/// they are read a little slower, which outweighs that in a long list.
MASKL_INLINE Eviction eviction_for(const DecodeArguments& args, bool is_read_once) {
  const bool is_short = args.totals->tiles <= args.most_passing_tiles;
  return is_read_once && is_short ? Eviction::first : Eviction::normal;
}

/// A warp fills 16 rows from `first_row` on, with those that the lanes from `first_lane` on have found. Null is a row
/// of zeros. Fetching ahead costs a call that is bound by an H200's memory 7%.
template <bool may_fetch_ahead = true, class Tile, class Stored>
MASKL_INLINE void copy_found_rows(Tile& tile, i32 first_row, i32 used_columns, const Stored* mine, i32 first_lane,
                                  Eviction eviction) {
  constexpr i32 columns_at_once = slab_chunks * Tile::chunk_columns;
  // Otherwise what follows from the lane is worked out before the caller's loop, and holds registers throughout it.
  u32 lane[1] = {threadIdx.x % warp_size};
  pin(lane);
  const u32 my_row = lane[0] / slab_chunks;
  const u32 my_column = lane[0] % slab_chunks * Tile::chunk_columns;
  // If ptxas can keep part of the shared address in a uniform register, it turns a copy with hints into an illegal
  // instruction. It cannot split the result of a shuffle.
  const u32 row_address = __shfl_sync(all_lanes, shared_address(tile.at[first_row + lane[0] % product_depth]), my_row);
#pragma unroll
  for (i32 base = 0; base < product_depth; base += warp_size / slab_chunks) {
    const u64 found = __shfl_sync(all_lanes, reinterpret_cast<u64>(mine), first_lane + base + my_row);
    const Stored* from = reinterpret_cast<const Stored*>(found) + my_column;
    const u32 place = Tile::place_of(base + my_row, my_column);
#pragma unroll
    for (i32 first = 0; first < Tile::columns; first += columns_at_once) {
      const auto is_below = [&](i32 end) { return first + columns_at_once <= end || first + my_column < end; };
      if (!is_below(Tile::columns)) continue;
      const bool exists = found != 0 && is_below(used_columns);
      if constexpr (instruction_set == 90) {
        const u32 to = row_address + (base * Tile::pitch + place + first) * static_cast<u32>(sizeof(Stored));
        copy_with_hints<(may_fetch_ahead && Tile::chunks * chunk_bytes % 256 == 0)>(to, from + first, exists, eviction);
      } else {
        copy_chunk(tile.at[first_row + base + my_row] + place + first, from + first, exists);
      }
    }
  }
}

}  // namespace maskl::device
