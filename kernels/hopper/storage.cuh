// What the forward kernel's warps share: one stream of tiles, and the buffers that follow it.
#pragma once

#include "hopper/async.cuh"
#include "hopper/wgmma.cuh"
#include "pair_bits.cuh"

namespace maskl::device {

/// A row of tiles for some heads of one sequence.
struct alignas(16) Item {
  Sequence sequence;
  i32 b;
  i32 first_query;
  i32 first_head;
  i32 kv_head;
};

struct alignas(16) Tile {
  enum Flag : u32 {
    first = 1,     ///< Of its item.
    last = 2,      ///< Of its item.
    has_bits = 4,  ///< Partial, with bits in the plan.
    evaluate = 8,  ///< Partial, and the plan had no room for its bits.
    ragged = 16,   ///< Fewer than tile_keys of its keys exist. An item that keeps nothing gets one tile with none.
    stop = 32,     ///< Not a tile: the stream has ended.
  };
  u32 flags;
  i32 first_key;
  u32 item;  ///< Counts this block's items.
  u32 slot;

  MASKL_INLINE bool is(u32 any_of) const { return (flags & any_of) != 0; }
};

template <class Config>
struct alignas(1024) Storage {
  static constexpr i32 rows = Config::warpgroups * warpgroup_rows;
  static constexpr i32 slabs = Config::head_dim / slab_columns;
  static constexpr bool is_fp8 = is_same<typename Config::Stored, E4M3>;
  static constexpr u32 query_bytes = rows * slabs * slab_row_bytes;
  static constexpr u32 key_bytes = tile_keys * slabs * slab_row_bytes;
  /// How far the scheduler runs ahead of the loader. More would hide more latency, but claim work too early.
  static constexpr u32 lookahead = 2;
  /// Consumers read the entry before their tile's, and trail the scheduler by at most the lookahead and the stages.
  static constexpr u32 ring = 16;
  static_assert(lookahead + Config::kv_stages + 3 <= ring);

  char q[Config::q_stages][query_bytes];
  char k[Config::kv_stages][key_bytes];
  char v[Config::kv_stages][key_bytes];
  char out[rows / warp_rows][query_bytes / (rows / warp_rows)];  ///< Each warp stages its own rows.
  u32 bits[Config::kv_stages][rows * words_per_query];           ///< Travels with K.
  Tile tiles[ring];
  Item items[ring];

  Pipeline<lookahead> described;         ///< Scheduler to loader: tiles[] and items[].
  Pipeline<Config::q_stages> q_loaded;   ///< Loader to consumers, once an item.
  Pipeline<Config::kv_stages> k_loaded;  ///< Loader to consumers, once a tile; it also publishes the Tile.
  Pipeline<Config::kv_stages> v_loaded;
  /// Copy engine to whoever finishes a tile before consumers see it: the wideners of e4m3, or else the loader, which
  /// uses the first barrier to clear the tail of a ragged V.
  Barrier k_landed[Config::kv_stages];
  Barrier v_landed[Config::kv_stages];

  MASKL_INLINE void init() {
    constexpr i32 consumer_warps = Config::warpgroups * warpgroup_warps;
    described.init(1);
    q_loaded.init(consumer_warps);
    k_loaded.init(consumer_warps);
    v_loaded.init(consumer_warps);
    for (u32 stage = 0; stage < Config::kv_stages; ++stage) {
      k_landed[stage].init(1);
      v_landed[stage].init(1);
    }
    fence_for_async_units();
  }

  MASKL_INLINE Tile& tile(u32 number) { return tiles[number % ring]; }
  MASKL_INLINE Item& item(u32 number) { return items[number % ring]; }
};

/// A packed tensor has one outer entry, whose rows are all the tokens.
MASKL_INLINE Corner corner_of(const Axis& axis, const Extent& extent, i32 b, i32 head, i32 row) {
  return {0, extent.start + row, head, axis.starts != nullptr ? 0 : b};
}

}  // namespace maskl::device
