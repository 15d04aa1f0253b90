// Whole tiles between global memory, shared memory and accumulators.
#pragma once

#include "attention/store.cuh"
#include "hopper/ordered_tiles.cuh"
#include "ptx/async.cuh"

namespace maskl::device {

/// Called by one thread. `rows` is the tile's; the map's box may have fewer.
template <i32 rows, i32 slabs, i32 element_bytes = 2>
MASKL_INLINE void load_slabs(u32 to, const TensorMap& map, Corner at, Barrier& done, Eviction eviction) {
#pragma unroll
  for (i32 slab = 0; slab < slabs; ++slab) {
    at.column = slab * slab_row_bytes / element_bytes;
    load_box(to + slab * rows * slab_row_bytes, map, at, done, eviction);
  }
}

template <i32 slabs, i32 element_bytes = 2>
MASKL_INLINE void prefetch_slabs(const TensorMap& map, Corner at) {
#pragma unroll
  for (i32 slab = 0; slab < slabs; ++slab)
    prefetch_box(map, {slab * slab_row_bytes / element_bytes, at.row, at.head, at.outer});
}

/// A warp zeroes a tile's rows from `kept` on, since a weight of zero would not cancel a NaN there.
template <i32 rows, i32 slabs>
MASKL_INLINE void clear_tail(char* tile, i32 kept) {
  for (i32 slab = 0; slab < slabs; ++slab) {
    uint4* chunks = reinterpret_cast<uint4*>(tile) + slab * rows * slab_chunks;
#pragma unroll 1
    for (i32 i = kept * slab_chunks + lane_index(); i < rows * slab_chunks; i += warp_size) chunks[i] = uint4{};
  }
  fence_for_async_units();
  __syncwarp();
}

/// A warp writes 16 rows of a tile that has `rows`, from the one at address `first_row` on. pair(i) is accumulators
/// 2 * i and 2 * i + 1.
template <i32 rows, i32 columns, class Pair>
MASKL_INLINE void stage_rows(u32 first_row, Pair pair, u32 first_column = 0) {
  const u32 first_chunk = first_column * slab_chunks / slab_columns + lane_index() / warp_rows;
#pragma unroll
  for (i32 step = 0; step < columns / 16; ++step) {
    const u32 offset = swizzled<rows>(lane_index() % warp_rows, first_chunk + 2 * step);
    store_matrices(first_row + offset, pair(4 * step), pair(4 * step + 1), pair(4 * step + 2), pair(4 * step + 3));
  }
}

/// A warp scales its accumulators, and stores them by way of its own rows of a tile in shared memory. Those rows are
/// busy until wait_for_store_sources(). If it `adds`, rows are in order and have been cleared.
template <class Element, i32 rows, i32 count>
MASKL_INLINE void store_rows(const float (&values)[count], const float (&factors)[2], const char* staging,
                             const TensorMap& map, RowsOut out, bool adds = false) {
  wait_for_store_sources();
  __syncwarp();
  stage_rows<rows, 2 * count>(shared_address(staging), [&](i32 i) {
    return pack<Element>(values[2 * i] * factors[i % 2], values[2 * i + 1] * factors[i % 2]);
  });
  if (rows_are_ordered && out.tensor.order.tokens != nullptr) {
    __syncwarp();
    scatter_rows<Element, rows, slabs_for(2 * count)>(staging, out.tensor, out.at, out.rows, out.end);
    // Backward stages in a buffer that TMA fills next.
    if (rows > warp_rows) fence_for_async_units();
    __syncwarp();
    return;
  }
  fence_for_async_units();
  __syncwarp();
  if (adds || out.rows < warp_rows) {
    // TMA clips only at the tensor's end, and the rows after these may be another sequence's.
    const i32 row_chunks = out.end * sizeof(Element) / chunk_bytes;
#pragma unroll 1
    for (i32 i = lane_index(); i < min(out.rows, warp_rows) * row_chunks; i += warp_size) {
      uint4* const to = reinterpret_cast<uint4*>(row_of<Element>(out.tensor, out.at, i / row_chunks)) + i % row_chunks;
      const uint4 chunk = *reinterpret_cast<const uint4*>(staging + swizzled<rows>(i / row_chunks, i % row_chunks));
      if (adds) {
        add_eight<Element>(to, chunk);
      } else {
        *to = chunk;
      }
    }
  } else if (elected()) {
#pragma unroll
    for (i32 slab = 0; slab < slabs_for(2 * count); ++slab) {
      out.at.column = slab * slab_columns;
      store_box(map, out.at, shared_address(staging) + slab * rows * slab_row_bytes, Eviction::normal);
    }
    commit_stores();
  }
  __syncwarp();
}

}  // namespace maskl::device
