// For e4m3 caches: the warps that widen each K and V tile in place, between the loader and the consumers.
#pragma once

#include "hopper/forward/storage.cuh"

namespace maskl::device {

/// The bytes land in the tile's last slabs, each row of them in its own row, so widening a row overwrites no other.
/// Rows past the sequence's end become zeros.
template <class Config, class Wide, i32 slabs>
MASKL_INLINE void widen_rows(char* tile, i32 first_row, i32 existing) {
  constexpr i32 keys = Config::tile_columns;
  constexpr i32 row_chunks = slabs * slab_chunks / 2;
  constexpr i32 row_lanes = slabs == 3 ? 16 : row_chunks;
  constexpr i32 rows_at_once = warp_size / row_lanes;
  constexpr i32 in_flight = Storage<Config>::producer_registers > 32 && keys % 64 == 0 ? 4 : 2;
  const char* bytes = tile + (slabs - landing_slabs<Config>(slabs)) * keys * slab_row_bytes;
  const i32 chunk = lane_index() % row_lanes;
  // Neighbouring lanes would store every other chunk, so half of each row's lanes store their second one first.
  const bool swaps = chunk % slab_chunks >= slab_chunks / 2;
#pragma unroll 1
  for (i32 base = 0; base < keys / Storage<Config>::widening_warps; base += in_flight * rows_at_once) {
    const auto row_of_load = [&](i32 i) { return first_row + base + i * rows_at_once + lane_index() / row_lanes; };
    uint2 halves[in_flight][2];
#pragma unroll
    for (i32 i = 0; i < in_flight; ++i) {
      const uint2* narrow = reinterpret_cast<const uint2*>(bytes + swizzled<keys>(row_of_load(i), chunk));
      halves[i][0] = row_of_load(i) < existing ? narrow[swaps ? 1 : 0] : uint2{};
      halves[i][1] = row_of_load(i) < existing ? narrow[swaps ? 0 : 1] : uint2{};
    }
    __syncwarp();
    if (chunk >= row_chunks) continue;
#pragma unroll
    for (i32 i = 0; i < 2 * in_flight; ++i) {
      const uint2 narrow = halves[i / 2][i % 2];
      *reinterpret_cast<uint4*>(tile + swizzled<keys>(row_of_load(i / 2), 2 * chunk + (i % 2 ^ swaps))) =
          widen_eight<Wide>(narrow.x, narrow.y);
    }
  }
  fence_for_async_units();
  __syncwarp();
}

/// Each warp takes its share of the rows, in the order of need: K of a tile, then V of the tile before.
template <class Config>
MASKL_INLINE void run_widener(Storage<Config>& shared, i32 warp) {
  using Shared = Storage<Config>;
  const i32 first_row = warp * Shared::keys / Shared::widening_warps;
  const auto await = [](Barrier(&landed)[Config::stages], u32 number) {
    landed[number % Config::stages].wait(number / Config::stages % 2);
  };
  const auto existing_in = [&](u32 number) {
    const Tile& tile = shared.stream.tile(number);
    return shared.stream.item(tile.item).sequence.kv.len - tile.first_column;
  };
  for (u32 number = 0;; ++number) {
    const u32 stage = number % Config::stages;
    await(shared.k_landed, number);
    const bool stops = shared.stream.tile(number).is(Tile::stop);
    if (!stops)
      widen_rows<Config, typename Config::Element, Shared::key_slabs>(shared.k[stage], first_row, existing_in(number));
    if (elected()) shared.k_loaded.filled[stage].arrive();
    if (number > 0) {
      await(shared.v_landed, number - 1);
      widen_rows<Config, typename ValueElement<Config>::Type, Shared::value_slabs>(shared.values_in(number), first_row,
                                                                                   existing_in(number - 1));
    }
    if (elected()) shared.v_loaded.filled[stage].arrive();
    if (stops) return;
  }
}

}  // namespace maskl::device
