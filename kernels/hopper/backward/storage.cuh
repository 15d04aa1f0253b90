// What the backward kernel's warps share. An item is a tile of keys of one key head. Its stream has a tile, here called
// a step, for each block of queries that keeps some of them, in each of that key head's query heads.
#pragma once

#include "attention/backward/differentiate.cuh"
#include "hopper/stream.cuh"
#include "ptx/wgmma.cuh"

namespace maskl::device {

/// Every tile is as wide as the wider of keys and values. Narrow ones have 128 keys, and one slab with 128 queries a
/// step or two with 64. Wide ones have 64 keys and 64 queries.
template <class Config>
struct alignas(1024) BackwardStorage {
  static constexpr i32 keys = Config::tile_rows;
  static constexpr i32 step_queries = Config::tile_columns;
  static constexpr i32 wider_dim = Config::head_dim > Config::value_dim ? Config::head_dim : Config::value_dim;
  static constexpr i32 slabs = slabs_for(wider_dim);
  static constexpr bool is_wide = slabs > 2;
  static constexpr i32 warp_queries = is_wide ? step_queries / 2 : step_queries;
  static constexpr i32 key_stages = is_wide ? 1 : 2;
  static constexpr u32 key_bytes = keys * slabs * slab_row_bytes;
  static constexpr u32 query_bytes = step_queries * slabs * slab_row_bytes;
  static constexpr u32 pair_bytes = keys * step_queries * sizeof(typename Config::Element);
  static_assert(Config::warps == 2 * warpgroup_warps);
  static_assert(keys == (is_wide ? 64 : 128) && step_queries == (slabs > 1 ? 64 : 128));

  char k[key_stages][key_bytes];
  char v[key_stages][key_bytes];  ///< Once a narrow item is done, also stages its dV and dK.
  char q[Config::stages][query_bytes];
  char d_out[Config::stages][query_bytes];
  char d_scores[2][(is_wide ? 2 : 1) * pair_bytes];  ///< Keys by queries. Wide ones are followed by weights().
  StatisticsFor<Config> statistics[Config::stages];
  /// Where each warp adds its share of a step. Null if it is blank.
  float* dq_sums[2 * Config::stages][Config::warps];
  TileStream<Config::stages> stream;

  Pipeline<key_stages> keys_loaded;         ///< Loader to consumers, once an item: K and V.
  Pipeline<Config::stages> queries_loaded;  ///< Loader to consumers, once a step; it also publishes the Tile.
  Pipeline<2> scores_shared;                ///< Narrow consumers to one another, once a step, by way of run_fencer().
  Barrier scores_written[2];
  Barrier landed;  ///< Copy engine to loader, for tiles whose tails the loader must clear.

  MASKL_INLINE char* weights(u32 step) { return d_scores[step % 2] + pair_bytes; }

  /// The corner of a warp's pairs in a step.
  static MASKL_INLINE i32 first_key(i32 warp) { return (is_wide ? warp % warpgroup_warps : warp) * warp_rows; }
  static MASKL_INLINE i32 first_query(i32 warp) { return is_wide ? warp / warpgroup_warps * warp_queries : 0; }

  /// With one slab a warpgroup has half the queries of a step's dQ. With more it has the first dims or the last.
  static MASKL_INLINE i32 first_dq_row(i32 warp) { return (slabs > 1 ? warp % warpgroup_warps : warp) * warp_rows; }
  static MASKL_INLINE constexpr i32 first_dq_column(i32 warp) {
    return warp / warpgroup_warps * (slabs / 2) * slab_columns;
  }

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
