// The warp that follows the stream of tiles and starts their copies, in the order that consumers need them:
// K of a tile, Q if it opens an item, then V of the tile before.
#pragma once

#include "hopper/forward/storage.cuh"
#include "hopper/tiles.cuh"

namespace maskl::device {

template <class Config>
class Loader {
  using Shared = Storage<Config>;
  static constexpr i32 keys = Shared::keys;
  static constexpr u32 slab_bytes = keys * slab_row_bytes;

 public:
  MASKL_INLINE Loader(const ForwardArguments& args, Shared& shared) : args_(args), shared_(shared) {}

  MASKL_INLINE void run() {
    for (u32 number = 0;; ++number) {
      shared_.stream.described.wait(number);
      const Tile tile = shared_.stream.tile(number);
      const bool stops = tile.is(Tile::stop);
      Barrier& k_filled = shared_.k_loaded.acquire(number);
      Barrier& k_landed = Shared::is_fp8 ? shared_.k_landed[number % Config::stages] : k_filled;
      __syncwarp();
      shared_.stream.described.release(number);
      if (stops) {
        if (elected()) k_landed.arrive();
      } else {
        load_keys(tile, number, k_landed);
      }
      // A single Q buffer is freed only by the previous tile's product, which V must not wait for.
      constexpr bool q_waits = Config::q_stages == 1 && !Config::q_in_registers;
      if (!q_waits && tile.is(Tile::first) && !stops) load_queries(tile.item);
      if (number > 0) load_values(number - 1);
      if (q_waits && tile.is(Tile::first) && !stops) load_queries(tile.item);
      if (!stops) continue;
      if constexpr (Shared::is_fp8) {
        shared_.v_loaded.acquire(number);
        if (elected()) shared_.v_landed[number % Config::stages].arrive();
      }
      return;
    }
  }

 private:
  MASKL_INLINE Corner corner_of_queries(u32 number) const {
    const Item& item = shared_.stream.item(number);
    return corner_of(args_.plan.grid.batch.q, item.sequence.q, item.b, item.first_head, item.first_row);
  }

  MASKL_INLINE void load_queries(u32 number) {
    Barrier& filled = shared_.q_loaded.acquire(number);
    if (!elected()) return;
    filled.arrive_expecting(Shared::query_bytes);
    load_slabs<Shared::rows, Shared::key_slabs>(shared_address(shared_.q[number % Config::q_stages]), args_.q_map,
                                                corner_of_queries(number), filled, Eviction::first);
  }

  MASKL_INLINE void load_keys(const Tile& tile, u32 number, Barrier& filled) {
    const u32 stage = number % Config::stages;
    if (elected()) {
      const u32 bit_bytes = tile.is(Tile::has_bits) ? args_.plan.grid.rows.size * words_per_query * sizeof(u32) : 0;
      filled.arrive_expecting(landing_slabs<Config>(Shared::key_slabs) * slab_bytes + bit_bytes);
      if (bit_bytes != 0) {
        const char* bits = reinterpret_cast<const char*>(args_.plan.bits) + static_cast<u64>(tile.slot) * bit_bytes;
        load_bytes(shared_address(shared_.bits[stage]), bits, bit_bytes, filled);
      }
    }
    load_tile<Shared::key_slabs>(tile, args_.k_map, shared_.k[stage], filled);
  }

  /// A weight of zero does not cancel a NaN, so values past a sequence's end must be cleared, unless the tensor ends
  /// there too and the copy has already done it. Keys need no such care: their scores are replaced.
  MASKL_INLINE void load_values(u32 number) {
    const Tile tile = shared_.stream.tile(number);

    char* buffer = shared_.v[number % Config::stages];
    const i32 existing = shared_.stream.item(tile.item).sequence.kv.len - tile.first_column;
    const bool has_tail =
        !Shared::is_fp8 && existing > 0 && existing < keys && has_neighbours(args_.plan.grid.batch.kv);

    Barrier& filled = shared_.v_loaded.acquire(number);
    Barrier& landed =
        Shared::is_fp8 ? shared_.v_landed[number % Config::stages] : (has_tail ? shared_.v_landed[0] : filled);
    if (elected()) landed.arrive_expecting(landing_slabs<Config>(Shared::value_slabs) * slab_bytes);
    load_tile<Shared::value_slabs>(tile, args_.v_map, buffer, landed);
    if (!has_tail) return;
    landed.wait(tails_++ % 2);
    clear_tail<keys, Shared::value_slabs>(buffer, existing);
    if (elected()) filled.arrive();
  }

  /// Boxes that hold no key of the sequence are aimed outside the tensor, as a page out of range is.
  template <i32 slabs>
  MASKL_INLINE void load_tile(const Tile& tile, const TensorMap& map, char* buffer, Barrier& done) const {
    const Item& item = shared_.stream.item(tile.item);
    constexpr i32 landing = landing_slabs<Config>(slabs);
    const u32 to = shared_address(buffer) + (slabs - landing) * slab_bytes;
    if constexpr (Config::paged) {
      const Pages& pages = args_.pages;
      __syncwarp();
#pragma unroll 1
      for (i32 row = lane_index() * args_.box_keys; row < keys; row += warp_size * args_.box_keys) {
        const u32 key = tile.first_column + row;
        const u32 page = key / pages.page_size;
        Corner at{0, static_cast<i32>(key - page * pages.page_size), item.kv_head, -1};
        if (key < item.sequence.kv.len)
          at.outer = pages.data[item.b * pages.sequence_stride + page * pages.page_stride];
        load_slabs<keys, landing, sizeof(typename Config::Stored)>(to + row * slab_row_bytes, map, at, done,
                                                                   Eviction::last);
      }
      __syncwarp();
    } else if (elected()) {
      Corner at = corner_of(args_.plan.grid.batch.kv, item.sequence.kv, item.b, item.kv_head, tile.first_column);
      if (tile.is(Tile::blank)) at.outer = -1;
      load_slabs<keys, landing, sizeof(typename Config::Stored)>(to, map, at, done, Eviction::last);
    }
  }

  const ForwardArguments& args_;
  Shared& shared_;
  u32 tails_ = 0;
};

}  // namespace maskl::device
