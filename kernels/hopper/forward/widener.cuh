// For e4m3 caches: a warp that widens each K or V tile in place, between the loader and the consumers.
#pragma once

#include "hopper/forward/storage.cuh"

namespace maskl::device {

/// The bytes land in the tile's last slabs, each row of them in its own row, so widening a row overwrites no other.
/// Rows past the sequence's end become zeros.
template <class Config, i32 slabs>
MASKL_INLINE void widen_tile(char* tile, i32 existing) {
  using Element = typename Config::Element;
  constexpr i32 keys = Config::tile_columns;
  constexpr i32 row_chunks = slabs * slab_chunks / 2;
  constexpr i32 row_lanes = slabs == 3 ? 16 : row_chunks;
  const char* bytes = tile + (slabs - landing_slabs<Config>(slabs)) * keys * slab_row_bytes;
  const i32 chunk = lane_index() % row_lanes;
#pragma unroll 1
  for (i32 row = lane_index() / row_lanes; row < keys; row += warp_size / row_lanes) {
    const uint4 narrow = row < existing ? *reinterpret_cast<const uint4*>(bytes + swizzled<keys>(row, chunk)) : uint4{};
    __syncwarp();
    if (chunk >= row_chunks) continue;
    *reinterpret_cast<uint4*>(tile + swizzled<keys>(row, 2 * chunk)) = widen_eight<Element>(narrow.x, narrow.y);
    *reinterpret_cast<uint4*>(tile + swizzled<keys>(row, 2 * chunk + 1)) = widen_eight<Element>(narrow.z, narrow.w);
  }
  fence_for_async_units();
  __syncwarp();
}

template <class Config>
MASKL_INLINE void run_widener(Storage<Config>& shared, bool of_keys) {
  for (u32 number = 0;; ++number) {
    const u32 stage = number % Config::stages;
    (of_keys ? shared.k_landed : shared.v_landed)[stage].wait(number / Config::stages % 2);
    const Tile tile = shared.stream.tile(number);
    if (!tile.is(Tile::stop)) {
      const i32 existing = shared.stream.item(tile.item).sequence.kv.len - tile.first_column;
      if (of_keys) {
        widen_tile<Config, Storage<Config>::key_slabs>(shared.k[stage], existing);
      } else {
        widen_tile<Config, Storage<Config>::value_slabs>(shared.values_of(number), existing);
      }
    }
    if (elected())
      (of_keys ? shared.k_loaded.filled[stage] : shared.v_loaded.filled[(number + 1) % Config::stages]).arrive();
    if (tile.is(Tile::stop)) return;
  }
}

}  // namespace maskl::device
