// What the backward kernel's warps share. An item is 128 keys of one key head. Its stream has a tile, here called a
// step, for each block of queries that keeps some of them, in each of that key head's query heads.
#pragma once

#include "backward/differentiate.cuh"
#include "hopper/stream.cuh"
#include "hopper/wgmma.cuh"

namespace maskl::device {

/// Every tile is as wide as the wider of keys and values: one slab with 128 queries a step, or two with 64.
template <class Config>
struct alignas(1024) BackwardStorage {
  static constexpr i32 step_queries = Config::tile_columns;
  static constexpr i32 slabs = 2 * slab_columns / step_queries;
  static constexpr u32 key_bytes = tile_keys * slabs * slab_row_bytes;
  static constexpr u32 query_bytes = step_queries * slabs * slab_row_bytes;
  static_assert(Config::tile_rows == tile_keys && Config::warps == 2 * warpgroup_warps);
  static_assert(slabs_for(Config::head_dim) <= slabs && slabs_for(Config::value_dim) <= slabs);

  char k[2][key_bytes];
  char v[2][key_bytes];  ///< Once an item is done, also stages its dV and dK.
  char q[Config::stages][query_bytes];
  char d_out[Config::stages][query_bytes];
  char d_scores[2][tile_keys * step_queries * 2];  ///< Keys by queries.
  Statistics<step_queries> statistics[Config::stages];
  float* dq_sums[2 * Config::stages]
                [Config::warps];  ///< Where each warp adds its share of a step. Null if it is blank.
  TileStream<Config::stages> stream;

  Pipeline<2> keys_loaded;                  ///< Loader to consumers, once an item: K and V.
  Pipeline<Config::stages> queries_loaded;  ///< Loader to consumers, once a step; it also publishes the Tile.
  Pipeline<2> scores_shared;                ///< Consumers to one another, once a step, by way of run_fencer().
  Barrier scores_written[2];
  Barrier landed;  ///< Copy engine to loader, for tiles whose tails the loader must clear.

  /// With two slabs a warpgroup has half the dims of a step's dQ, and with one half its queries.
  static MASKL_INLINE i32 first_dq_row(i32 warp) { return (slabs > 1 ? warp % warpgroup_warps : warp) * warp_rows; }
  static MASKL_INLINE i32 first_dq_column(i32 warp) { return slabs > 1 ? warp / warpgroup_warps * slab_columns : 0; }

  MASKL_INLINE void init() {
    stream.described.init(1);
    keys_loaded.init(Config::warps);
    queries_loaded.init(Config::warps);
    scores_shared.init(Config::warps);
    for (Barrier& written : scores_written) written.init(Config::warps);
    landed.init(1);
    fence_for_async_units();
  }
};

}  // namespace maskl::device
