// What the forward kernel's warps share: one stream of tiles, and the buffers that follow it.
#pragma once

#include "hopper/stream.cuh"
#include "plan/pair_bits.cuh"
#include "ptx/wgmma.cuh"

namespace maskl::device {

template <class Element>
MASKL_INLINE constexpr i32 slabs_of(i32 dim) {
  return slabs_for(dim * sizeof(Element) / 2);
}

/// What the weights and the values are multiplied as, under 16-bit queries. e4m3 becomes f16 in one instruction, and
/// bf16 in four.
template <class Config, class Stored = typename Config::Stored>
struct ValueElement {
  using Type = Stored;
};
template <class Config, Float8 Stored>
struct ValueElement<Config, Stored> {
  using Type = F16;
};

/// Where an item's results go. The loader works it out, to spare the consumers.
struct alignas(16) Destination {
  i32 rows;  ///< Of each head, that exist.
  i32 row;
  i32 head;
  i32 outer;

  i32 b;
  i32 kv_head;
  u32 part_ticket;  ///< `whole` unless the item is a part of a split row.

  static constexpr u32 whole = ~0U;
};

template <class Config>
struct alignas(1024) Storage {
  static constexpr i32 warpgroups = Config::warps / warpgroup_warps;
  static constexpr i32 rows = Config::tile_rows;
  static constexpr i32 keys = Config::tile_columns;
  static constexpr i32 key_slabs = slabs_of<typename Config::Query>(Config::head_dim);
  static constexpr i32 value_slabs = slabs_for(Config::value_dim);
  /// Warps between the loaders and the consumers widen 8-bit K and V, or if the queries are e4m3 too transpose V.
  static constexpr bool converts = Float8<typename Config::Stored>;
  static constexpr bool multiplies_e4m3 = Float8<typename Config::Query>;
  static constexpr bool widens = converts && !multiplies_e4m3;
  /// They have a warpgroup of their own, or take two loaders' places.
  static constexpr i32 producer_groups = Config::producer_warps / warpgroup_warps;
  static constexpr i32 converting_warps = !converts ? 0 : (producer_groups > 1 ? warpgroup_warps : 2);
  static constexpr i32 loading_warps = Config::producer_warps - converting_warps - 1;
  // The warpgroups' registers add up to what the block was launched with.
  static constexpr i32 launched_registers = 512 / Config::resident_blocks / (warpgroups + producer_groups) / 8 * 8;
  static constexpr i32 producer_registers = launched_registers > 128 || (warpgroups == 1 && launched_registers == 128)
                                                ? 40
                                                : 32;
  static constexpr i32 consumer_registers =
      (launched_registers * (warpgroups + producer_groups) - producer_registers * producer_groups) / warpgroups / 8 * 8;
  static constexpr i32 table_slabs = slabs_for(keys * Config::table_entry_bytes / 2);
  static constexpr u32 table_bytes = rows * table_slabs * slab_row_bytes;
  static constexpr u32 query_bytes = rows * key_slabs * slab_row_bytes;
  static constexpr u32 staged_bytes = warp_rows * value_slabs * slab_row_bytes;
  static_assert(rows == warpgroups * warpgroup_rows);

  char q[Config::q_stages][query_bytes];
  static constexpr u32 slab_bytes = keys * slab_row_bytes;
  static constexpr u32 key_bytes = key_slabs * slab_bytes;
  static constexpr u32 value_bytes = multiplies_e4m3 ? Config::value_dim * slab_row_bytes : value_slabs * slab_bytes;
  static constexpr u32 stored_key_bytes = slabs_of<typename Config::Stored>(Config::head_dim) * slab_bytes;
  static constexpr u32 stored_value_bytes = slabs_of<typename Config::Stored>(Config::value_dim) * slab_bytes;
  static constexpr u32 first_table = Config::value_stages * value_bytes;
  static constexpr u32 first_key_landing = first_table + Config::table_stages * table_bytes;
  static constexpr u32 first_value_landing = first_key_landing + Config::key_landings * stored_key_bytes;
  char k[Config::stages][key_bytes];
  /// The stages of V and of the table, and the buffers where tiles land that are yet to be converted. Without such
  /// buffers a tile lands in the last slabs of its stage.
  char buffers[first_value_landing + Config::value_landings * stored_value_bytes];
  char out[Config::warps][Config::stages_output ? staged_bytes : chunk_bytes];  ///< Each warp stages its own rows.
  u32 bits[Config::stages][rows * words_per_query];                             ///< Travels with K.
  TileStream<Config::value_stages + Config::value_landings + Config::key_landings / 2> stream;
  Destination destinations[8];  ///< Travel with Q, and are read until the next item has begun.
  static_assert(Config::q_stages + 2 <= 8);

  Pipeline<Config::q_stages> q_loaded;      ///< Loader to consumers, once an item.
  Pipeline<Config::stages> k_loaded;        ///< Loader to consumers, once a tile; it also publishes the Tile.
  Pipeline<Config::value_stages> v_loaded;  ///< One behind: its first use holds nothing.
  static constexpr u32 table_stages = Config::table_stages > 0 ? Config::table_stages : 1;
  Pipeline<table_stages> table_loaded;  ///< Loader to consumers, once a tile, if the score has a table in tiles.
  /// Loaders to converting warps. Without those, V's loader uses the first barrier to clear the tail of a ragged tile.
  Pipeline<(Config::key_landings > 0 ? Config::key_landings : Config::stages)> k_landed;
  Pipeline<(Config::value_landings > 0 ? Config::value_landings : Config::value_stages)> v_landed;
  u32 tails_cleared;  ///< The loader has no register for this.

  MASKL_INLINE Destination& destination(u32 item) { return destinations[item % 8]; }
  MASKL_INLINE char* values_of(u32 tile) { return values_in(tile + 1); }
  MASKL_INLINE char* values_in(u32 use) { return buffers + use % Config::value_stages * value_bytes; }
  MASKL_INLINE char* table_of(u32 tile) { return buffers + first_table + tile % table_stages * table_bytes; }
  MASKL_INLINE char* landed_keys(u32 tile) {
    if constexpr (Config::key_landings == 0)
      return k[tile % Config::stages] + key_bytes - stored_key_bytes;
    else
      return buffers + first_key_landing + tile % Config::key_landings * stored_key_bytes;
  }
  MASKL_INLINE char* landed_values(u32 tile) {
    if constexpr (Config::value_landings == 0)
      return values_of(tile) + value_bytes - stored_value_bytes;
    else
      return buffers + first_value_landing + tile % Config::value_landings * stored_value_bytes;
  }
  /// From the tile's first key to its sequence's end.
  MASKL_INLINE i32 existing_keys(u32 tile) {
    return stream.item(stream.tile(tile).item).sequence.kv.len - stream.tile(tile).first_column;
  }

  MASKL_INLINE void init() {
    tails_cleared = 0;
    stream.described.init(loading_warps);
    q_loaded.init(Config::warps);
    k_loaded.init(Config::warps, widens ? converting_warps : 1);
    v_loaded.init(Config::warps, converts ? converting_warps : 1);
    if (Config::table_stages > 0) table_loaded.init(Config::warps);
    if (widens) k_landed.init(converting_warps);
    v_landed.init(converts ? converting_warps : 1);
    fence_for_async_units();
  }
};

}  // namespace maskl::device
