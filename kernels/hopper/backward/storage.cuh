// What the backward kernel's warps share. An item is 128 keys of one key head. Its stream has a tile, here called a
// step, for each block of queries that keeps some of them, in each of that key head's query heads.
#pragma once

#include "hopper/stream.cuh"
#include "hopper/wgmma.cuh"
#include "plan/tiling.cuh"

namespace maskl::device {

/// dQ is summed in f32, one block of queries at a time, each thread's accumulators together in groups of four.
/// At dim 128 a warpgroup has half the dims of the block, and at dim 64 half its queries.
constexpr i32 backward_warps = 2 * warpgroup_warps;
constexpr i32 dq_groups = 8;
static_assert(backward_warps * dq_groups * warp_size * 4 == step_elements);

/// Numbers the blocks of queries, for their sums and statistics.
template <u32 size>
MASKL_INLINE i64 query_block(const BackwardArguments& args, i32 b, i32 h, const Extent& queries, u32 query) {
  const Tiling& blocks = args.query_blocks;
  const i32 first = args.batch.q.starts != nullptr ? queries.start / size + b : b * blocks.per_sequence;
  return h * blocks.slots + first + query / size;
}

template <class Config>
struct alignas(1024) BackwardStorage {
  static constexpr i32 step_queries = step_elements / Config::head_dim;
  static constexpr i32 slabs = Config::head_dim / slab_columns;
  static constexpr u32 key_bytes = tile_keys * slabs * slab_row_bytes;
  static constexpr u32 query_bytes = step_queries * slabs * slab_row_bytes;

  /// For each query of a step.
  struct alignas(16) Statistics {
    float shift[step_queries];  ///< Minus the log-sum-exp: in bits without a score, else natural.
    float delta[step_queries];  ///< dO . O - dLSE
  };

  char k[2][key_bytes];
  char v[2][key_bytes];  ///< Once an item is done, also stages its dV and dK.
  char q[Config::stages][query_bytes];
  char d_out[Config::stages][query_bytes];
  char d_scores[2][tile_keys * step_queries * 2];  ///< Keys by queries.
  Statistics statistics[Config::stages];
  TileStream<Config::stages> stream;

  Pipeline<2> keys_loaded;                  ///< Loader to consumers, once an item: K and V.
  Pipeline<Config::stages> queries_loaded;  ///< Loader to consumers, once a step; it also publishes the Tile.
  Pipeline<2> scores_shared;                ///< Consumers to one another, once a step.
  Barrier landed;                           ///< Copy engine to loader, for tiles whose tails the loader must clear.

  MASKL_INLINE void init() {
    stream.described.init(1);
    keys_loaded.init(backward_warps);
    queries_loaded.init(backward_warps);
    scores_shared.init(backward_warps, backward_warps);
    landed.init(1);
    fence_for_async_units();
  }
};

}  // namespace maskl::device
