// What the warps of the sweeping kernel share. An item holds 64 tokens of one side, and sweeps the tiles of the other
// side that it is paired with, so each gradient has one owner.
#pragma once

#include "attention/backward/statistics.cuh"
#include "hopper/stream.cuh"
#include "ptx/wgmma.cuh"

namespace maskl::device {

/// Named for the gradient that its items sum. Items come in this order.
enum class Sweep : unsigned char { keys, values, queries };

template <class Config>
struct alignas(1024) SweepStorage {
  static constexpr i32 tokens = warpgroup_rows;  ///< Of a tile, on both sides.
  static constexpr i32 slab_bytes = tokens * slab_row_bytes;
  static constexpr i32 key_slabs = slabs_for(Config::head_dim);  ///< Of K, and of Q.
  static constexpr i32 value_slabs = slabs_for(Config::value_dim);
  static constexpr i32 step_slabs = key_slabs + value_slabs;
  /// With narrow heads a warpgroup has room for both dK and dV. Each then has items, producers and storage of its own.
  static constexpr bool sums_both = key_slabs <= 2 && value_slabs <= 2;
  static constexpr i32 teams = sums_both ? 2 : 1;
  static constexpr i32 warps = Config::warps / teams;  ///< A team's consumers.
  static constexpr i32 warpgroups = warps / warpgroup_warps;
  static constexpr bool holds_two_steps = Config::stages >= 2 * step_slabs;
  static constexpr u32 step_stages = 2;
  static_assert(Config::tile_rows == tokens && Config::tile_columns == tokens);
  static_assert(Config::stages > key_slabs && Config::stages > value_slabs && (holds_two_steps || !sums_both));

  /// A step streams two tensors. The second is the one that its gradient needs, so the first can leave the ring early.
  static MASKL_INLINE constexpr i32 first_slabs(Sweep sweep) {
    return sweep == Sweep::values ? key_slabs : value_slabs;
  }

  char held[step_slabs][slab_bytes];  ///< The item's K and V, or its Q and dO.
  char ring[Config::stages][slab_bytes];
  char pairs[slab_bytes];  ///< Weights, or their scores' gradients: keys by queries.
  StatisticsFor<Config> statistics[step_stages];
  TileStream<step_stages> stream;
  Sweep sweeps[decltype(stream)::ring];  ///< Of the stream's items.

  Pipeline<1> held_loaded;               ///< Loader to consumers, once an item that is not blank.
  Pipeline<Config::stages> slab_loaded;  ///< Loader to consumers.
  Pipeline<step_stages> step_loaded;     ///< Loader to consumers: the statistics. It also publishes the Tile.
  Barrier landed;                        ///< TMA to loader, for tiles whose tails the loader must clear.

  MASKL_INLINE char* slab(u32 number) { return ring[number % Config::stages]; }
  MASKL_INLINE Sweep sweep_of(const Tile& tile) const { return sweeps[tile.item % stream.ring]; }

  MASKL_INLINE void init() {
    stream.described.init(1);
    held_loaded.init(warps);
    slab_loaded.init(warps);
    step_loaded.init(warps);
    landed.init(1);
    fence_for_async_units();
  }
};

}  // namespace maskl::device
