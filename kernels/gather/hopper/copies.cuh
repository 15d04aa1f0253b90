// How one warp gathers rows into a swizzled tile, by cp.async.
#pragma once

#include "portable/tile.cuh"
#include "ptx/async.cuh"
#include "ptx/wgmma.cuh"

namespace maskl::device {

/// Fills 32 rows from `first_row` on, of a tile that has `rows`. The source is as for copy_rows().
template <class Element, i32 rows, i32 dim, Eviction eviction = Eviction::normal, class Source>
MASKL_INLINE void gather_rows(char* tile, i32 first_row, Source source) {
  const u32 chunk = lane_index() % lanes_per_row;
  const u32 column = chunk * (chunk_bytes / sizeof(Element));
  // A copy with hints needs an address that ptxas cannot split, as in copy_found_rows().
  const u32 tile_address =
      eviction != Eviction::normal ? __shfl_sync(all_lanes, shared_address(tile), lane_index() ^ 1) : 0;
#pragma unroll
  for (i32 base = 0; base < warp_size; base += warp_size / lanes_per_row) {
    const SourceRow<Element> from = source(base);
    char* to = tile + first_row * slab_row_bytes + swizzled<rows>(base + row_of_lane(), chunk);
#pragma unroll
    for (i32 slab = 0; slab < slabs_for(dim); ++slab) {
      const bool is_inside = (slab + 1) * slab_columns <= dim || column + slab * slab_columns < dim;
      if constexpr (eviction != Eviction::normal) {
        copy_with_hints<false>(tile_address + static_cast<u32>(to - tile) + slab * rows * slab_row_bytes,
                               from.data + column + slab * slab_columns, from.exists && is_inside, eviction);
      } else {
        copy_chunk(reinterpret_cast<Element*>(to + slab * rows * slab_row_bytes),
                   from.data + column + slab * slab_columns, from.exists && is_inside);
      }
    }
  }
}

/// No thread may end while its copies run.
MASKL_INLINE void drain_copies() {
  commit_copies();
  wait_for_copies<0>();
}

/// The next number of a counter that all blocks share. Called by a whole warp.
MASKL_INLINE u32 draw_ticket(u32* counter) { return uniform(lane_index() == 0 ? atomicAdd(counter, 1U) : 0); }

}  // namespace maskl::device
