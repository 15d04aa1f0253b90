// For 8-bit caches under wider queries: the warps that widen each K and V tile, between the loaders and the consumers.
#pragma once

#include "hopper/forward/key_tiles.cuh"

namespace maskl::device {

/// A warp widens its share of a tile's rows, eight rows by one wide slab at a time. Eight neighbouring lanes take the
/// same chunk of those rows, so none meets another in a bank. Slabs go in order, which lets a tile land in the last
/// slabs of its own buffer. Rows from `existing` on become zeros.
template <class Config, class Wide, i32 slabs>
MASKL_INLINE void widen_rows(char* from, char* to, i32 warp, i32 existing) {
  constexpr i32 keys = Config::tile_columns;
  constexpr i32 band_rows = 8, narrow_chunks = slab_chunks / 2;
  constexpr i32 my_rows = keys / Storage<Config>::converting_warps, pieces = my_rows / band_rows * slabs;
  constexpr i32 ahead = 2;
  static_assert(my_rows % band_rows == 0);
  const u32 lane = pinned_lane(), row = warp * my_rows + lane % band_rows, chunk = lane / band_rows;
  char* const sources[2] = {from + swizzled<keys>(row, chunk), from + swizzled<keys>(row, chunk + narrow_chunks)};
  char* const places[2] = {to + swizzled<keys>(row, 2 * chunk), to + swizzled<keys>(row, 2 * chunk + 1)};
  const auto chunk_at = [](char* first, i32 piece, i32 slab) -> uint4& {
    return *reinterpret_cast<uint4*>(first + (slab * keys + piece / slabs * band_rows) * slab_row_bytes);
  };
  const auto narrow = [&](i32 piece) -> uint4& {
    return chunk_at(sources[piece % slabs % 2], piece, piece % slabs / 2);
  };

  if (existing < keys) {
#pragma unroll
    for (i32 piece = 0; piece < pieces; ++piece) {
      if (static_cast<i32>(row) + piece / slabs * band_rows >= existing) narrow(piece) = {};
    }
  }
  uint4 loaded[pieces];
#pragma unroll
  for (i32 piece = -ahead; piece < pieces; ++piece) {
    if (piece + ahead < pieces) loaded[piece + ahead] = narrow(piece + ahead);
    if (piece < 0) continue;
    if (Config::key_landings == 0 || Config::value_landings == 0) __syncwarp();
    const uint4 bytes = loaded[piece];
    chunk_at(places[0], piece, piece % slabs) = widen_eight<Wide, typename Config::Stored>(bytes.x, bytes.y);
    chunk_at(places[1], piece, piece % slabs) = widen_eight<Wide, typename Config::Stored>(bytes.z, bytes.w);
  }
  fence_for_async_units();
  __syncwarp();
}

/// In the order of need: K of a tile, then V of the tile before.
template <class Config>
MASKL_INLINE void run_widener(const Plan& plan, Storage<Config>& shared, i32 warp) {
  using Shared = Storage<Config>;
  for (u32 number = 0;; ++number) {
    shared.k_landed.wait(number);
    const Tile& tile = shared.stream.tile(number);
    const bool stops = uniform(tile.is(Tile::stop));
    Barrier& keys_done = shared.k_loaded.acquire(number);
    if (!stops) {
      if (warp == 0 && tile.is(Tile::has_bits)) {
        if (elected()) keys_done.expect(bit_bytes_of(plan));
        load_bits(plan, tile, shared.bits[number % Config::stages], keys_done);
      }
      // Keys past the sequence's end need no care: their scores are replaced.
      widen_rows<Config, typename Config::Element, Shared::key_slabs>(
          shared.landed_keys(number), shared.k[number % Config::stages], warp, Shared::keys);
    }
    if (elected()) keys_done.arrive();
    shared.k_landed.release(number);

    Barrier& values_done = shared.v_loaded.acquire(number);
    if (number > 0) {
      shared.v_landed.wait(number - 1);
      widen_rows<Config, typename ValueElement<Config>::Type, Shared::value_slabs>(
          shared.landed_values(number - 1), shared.values_in(number), warp, shared.existing_keys(number - 1));
      shared.v_landed.release(number - 1);
    }
    if (elected()) values_done.arrive();
    if (stops) return;
  }
}

}  // namespace maskl::device
