// For e4m3 caches: a warp that widens each K or V tile in place, between the loader and the consumers.
#pragma once

#include "hopper/forward/storage.cuh"

namespace maskl::device {

/// The bytes land in the tile's last slab, one row of them in each of its rows, so widening a row overwrites no other.
/// Rows past the sequence's end become zeros.
template <class Config>
MASKL_INLINE void widen_tile(char* tile, i32 keys) {
  using Element = typename Config::Element;
  constexpr i32 row_chunks = Config::head_dim / chunk_bytes;
  const char* bytes = tile + (Storage<Config>::slabs - 1) * tile_keys * slab_row_bytes;
  const i32 chunk = lane_index() % row_chunks;
#pragma unroll 1
  for (i32 row = lane_index() / row_chunks; row < tile_keys; row += warp_size / row_chunks) {
    const uint4 narrow =
        row < keys ? *reinterpret_cast<const uint4*>(bytes + swizzled<tile_keys>(row, chunk)) : uint4{};
    __syncwarp();
    const auto store = [&](i32 half, u32 low, u32 high) {
      *reinterpret_cast<uint4*>(tile + swizzled<tile_keys>(row, 2 * chunk + half)) = {
          widen<Element>(low), widen<Element>(low >> 16), widen<Element>(high), widen<Element>(high >> 16)};
    };
    store(0, narrow.x, narrow.y);
    store(1, narrow.z, narrow.w);
  }
  fence_for_async_units();
  __syncwarp();
}

template <class Config>
MASKL_INLINE void run_widener(Storage<Config>& shared, bool of_keys) {
  for (u32 number = 0;; ++number) {
    const u32 stage = number % Config::kv_stages;
    (of_keys ? shared.k_landed : shared.v_landed)[stage].wait(number / Config::kv_stages % 2);
    const Tile tile = shared.stream.tile(number);
    if (!tile.is(Tile::stop)) {
      widen_tile<Config>((of_keys ? shared.k : shared.v)[stage],
                         shared.stream.item(tile.item).sequence.kv.len - tile.first_column);
    }
    if (elected()) (of_keys ? shared.k_loaded : shared.v_loaded).filled[stage].arrive();
    if (tile.is(Tile::stop)) return;
  }
}

}  // namespace maskl::device
