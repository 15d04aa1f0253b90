// What the forward kernel's warps share: one stream of tiles, and the buffers that follow it.
#pragma once

#include "hopper/stream.cuh"
#include "hopper/wgmma.cuh"
#include "pair_bits.cuh"

namespace maskl::device {

template <class Config>
struct alignas(1024) Storage {
  static constexpr i32 rows = Config::warpgroups * warpgroup_rows;
  static constexpr i32 slabs = Config::head_dim / slab_columns;
  static constexpr bool is_fp8 = is_same<typename Config::Stored, E4M3>;
  static constexpr u32 query_bytes = rows * slabs * slab_row_bytes;
  static constexpr u32 key_bytes = tile_keys * slabs * slab_row_bytes;

  char q[Config::q_stages][query_bytes];
  char k[Config::kv_stages][key_bytes];
  char v[Config::kv_stages][key_bytes];
  char out[rows / warp_rows][query_bytes / (rows / warp_rows)];  ///< Each warp stages its own rows.
  u32 bits[Config::kv_stages][rows * words_per_query];           ///< Travels with K.
  TileStream<Config::kv_stages> stream;

  Pipeline<Config::q_stages> q_loaded;   ///< Loader to consumers, once an item.
  Pipeline<Config::kv_stages> k_loaded;  ///< Loader to consumers, once a tile; it also publishes the Tile.
  Pipeline<Config::kv_stages> v_loaded;
  /// Copy engine to whoever finishes a tile before consumers see it: the wideners of e4m3, or else the loader, which
  /// uses the first barrier to clear the tail of a ragged V.
  Barrier k_landed[Config::kv_stages];
  Barrier v_landed[Config::kv_stages];

  MASKL_INLINE void init() {
    constexpr i32 consumer_warps = Config::warpgroups * warpgroup_warps;
    stream.described.init(1);
    q_loaded.init(consumer_warps);
    k_loaded.init(consumer_warps);
    v_loaded.init(consumer_warps);
    for (u32 stage = 0; stage < Config::kv_stages; ++stage) {
      k_landed[stage].init(1);
      v_landed[stage].init(1);
    }
    fence_for_async_units();
  }
};

}  // namespace maskl::device
