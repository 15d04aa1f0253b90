// What the forward kernel's warps share: one stream of tiles, and the buffers that follow it.
#pragma once

#include "hopper/stream.cuh"
#include "plan/pair_bits.cuh"
#include "ptx/wgmma.cuh"

namespace maskl::device {

/// The slabs that TMA fills. An e4m3 tile has half as many, which land in the last of its buffer.
template <class Config>
MASKL_INLINE constexpr i32 landing_slabs(i32 slabs) {
  return is_same<typename Config::Stored, E4M3> ? (slabs + 1) / 2 : slabs;
}

/// What the weights and the values are multiplied as. e4m3 becomes f16 in one instruction, and bf16 in four.
template <class Config, class Stored = typename Config::Stored>
struct ValueElement {
  using Type = Stored;
};
template <class Config>
struct ValueElement<Config, E4M3> {
  using Type = F16;
};

/// Where an item's results go. The loader works it out, to spare the consumers.
struct alignas(16) Destination {
  i32 rows;  ///< Of each head, that exist.
  i32 row;
  i32 head;
  i32 outer;

  i32 kv_head;
  u32 part_ticket;  ///< `whole` unless the item is a part of a split row.

  static constexpr u32 whole = ~0U;
};

template <class Config>
struct alignas(1024) Storage {
  static constexpr i32 warpgroups = Config::warps / warpgroup_warps;
  static constexpr i32 rows = Config::tile_rows;
  static constexpr i32 keys = Config::tile_columns;
  static constexpr i32 key_slabs = slabs_for(Config::head_dim);
  static constexpr i32 value_slabs = slabs_for(Config::value_dim);
  static constexpr bool is_fp8 = is_same<typename Config::Stored, E4M3>;
  // The warpgroups' registers add up to what the block was launched with.
  static constexpr i32 launched_registers = 512 / Config::resident_blocks / (warpgroups + 1) / 8 * 8;
  static constexpr i32 producer_registers = launched_registers > 128 || (warpgroups == 1 && launched_registers == 128)
                                                ? 40
                                                : 32;
  static constexpr i32 consumer_registers =
      (launched_registers * (warpgroups + 1) - producer_registers) / warpgroups / 8 * 8;
  static constexpr i32 widening_warps = 2;
  static constexpr i32 table_slabs = slabs_for(keys * Config::table_entry_bytes / 2);
  static constexpr u32 table_bytes = rows * table_slabs * slab_row_bytes;
  static constexpr u32 query_bytes = rows * key_slabs * slab_row_bytes;
  static constexpr u32 staged_bytes = warp_rows * value_slabs * slab_row_bytes;
  static_assert(rows == warpgroups * warpgroup_rows);

  char q[Config::q_stages][query_bytes];
  char k[Config::stages][keys * key_slabs * slab_row_bytes];
  static constexpr u32 value_bytes = keys * value_slabs * slab_row_bytes;
  char v_then_table[Config::stages * value_bytes + Config::table_stages * table_bytes];
  char out[Config::warps][Config::stages_output ? staged_bytes : chunk_bytes];  ///< Each warp stages its own rows.
  u32 bits[Config::stages][rows * words_per_query];                             ///< Travels with K.
  TileStream<Config::stages> stream;
  Destination destinations[8];  ///< Travel with Q, and are read until the next item has begun.
  static_assert(Config::q_stages + 2 <= 8);

  Pipeline<Config::q_stages> q_loaded;  ///< Loader to consumers, once an item.
  Pipeline<Config::stages> k_loaded;    ///< Loader to consumers, once a tile; it also publishes the Tile.
  Pipeline<Config::stages> v_loaded;    ///< One behind: its first use holds nothing.
  static constexpr u32 table_stages = Config::table_stages > 0 ? Config::table_stages : 1;
  Pipeline<table_stages> table_loaded;  ///< Loader to consumers, once a tile, if the score has a table in tiles.
  /// TMA to whoever finishes a tile before consumers see it: the wideners of e4m3, or else the loader, which
  /// uses the first barrier to clear the tail of a ragged V.
  Barrier k_landed[Config::stages];
  Barrier v_landed[Config::stages];
  u32 tails_cleared;  ///< The loader has no register for this.

  MASKL_INLINE Destination& destination(u32 item) { return destinations[item % 8]; }
  MASKL_INLINE char* values_of(u32 tile) { return values_in(tile + 1); }
  MASKL_INLINE char* values_in(u32 use) { return v_then_table + use % Config::stages * value_bytes; }
  MASKL_INLINE char* table_of(u32 tile) {
    return v_then_table + Config::stages * value_bytes + tile % table_stages * table_bytes;
  }

  MASKL_INLINE void init() {
    tails_cleared = 0;
    stream.described.init(is_fp8 ? 1 : 3);
    q_loaded.init(Config::warps);
    k_loaded.init(Config::warps, is_fp8 ? widening_warps : 1);
    v_loaded.init(Config::warps, is_fp8 ? widening_warps : 1);
    if (Config::table_stages > 0) table_loaded.init(Config::warps);
    for (u32 stage = 0; stage < Config::stages; ++stage) {
      k_landed[stage].init(1);
      v_landed[stage].init(1);
    }
    fence_for_async_units();
  }
};

}  // namespace maskl::device
