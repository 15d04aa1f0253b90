// The warps that follow the stream of tiles and start their copies.
#pragma once

#include "abi/forward.h"
#include "attention/key_rows.cuh"
#include "hopper/forward/storage.cuh"
#include "hopper/tiles.cuh"
#include "plan/tile_bits.cuh"

namespace maskl::device {

template <class Config>
class Loader {
  using Shared = Storage<Config>;
  static constexpr i32 keys = Shared::keys;
  static constexpr u32 slab_bytes = keys * slab_row_bytes;

 public:
  MASKL_INLINE Loader(const ForwardArguments& args, Shared& shared) : args_(args), shared_(shared) {}

  /// With a warp for each tensor, none waits for another's buffers.
  MASKL_INLINE void run_keys() {
    prefetch_map(args_.k_map);
    follow([&](const Tile& tile, u32 number) { load_keys(tile, number); });
  }
  MASKL_INLINE void run_values() {
    prefetch_map(args_.v_map);
    skip_first_values();
    follow([&](const Tile& tile, u32 number) {
      if (!tile.is(Tile::stop)) load_values(tile, number);
    });
  }
  MASKL_INLINE void run_queries() {
    prefetch_map(args_.q_map);
    clear_spare_queries();
    follow([&](const Tile& tile, u32) { load_queries(tile); });
  }

  /// One warp does it all, in the order of need: K of a tile, Q if it opens an item, then V of the tile before.
  MASKL_INLINE void run_all() {
    clear_spare_queries();
    skip_first_values();
    follow([&](const Tile& tile, u32 number) {
      load_keys(tile, number);
      // A single Q buffer is freed only by the previous tile's product, which V must not wait for.
      constexpr bool q_waits = Config::q_stages == 1 && !Config::q_in_registers;
      if (!q_waits) load_queries(tile);
      if (number > 0) load_values(shared_.stream.tile(number - 1), number - 1);
      if (q_waits) load_queries(tile);
      if (!tile.is(Tile::stop)) return;
      shared_.v_loaded.acquire(number + 1);
      if (elected()) shared_.v_landed[number % Config::stages].arrive();
    });
  }

 private:
  template <class Load>
  MASKL_INLINE void follow(Load load) {
    for (u32 number = 0;; ++number) {
      shared_.stream.described.wait(number);
      const Tile tile = shared_.stream.tile(number);
      __syncwarp();
      shared_.stream.described.release(number);
      load(tile, number);
      if (tile.is(Tile::stop)) return;
    }
  }

  MASKL_INLINE void skip_first_values() {
    if (elected()) shared_.v_loaded.filled[0].arrive();
  }

  MASKL_INLINE i32 used_rows() const { return args_.work.heads_per_item * args_.plan.grid.rows.size; }

  /// Heads that do not divide the warps leave some spare, which would be slow on whatever their rows held.
  MASKL_INLINE void clear_spare_queries() {
    if (used_rows() == Shared::rows) return;
    for (char* queries : shared_.q) clear_tail<Shared::rows, Shared::key_slabs>(queries, used_rows());
  }

  MASKL_INLINE void load_queries(const Tile& tile) {
    if (!tile.is(Tile::first) || tile.is(Tile::stop)) return;
    const Item& item = shared_.stream.item(tile.item);
    Corner at = corner_of(args_.plan.grid.batch.q, item.sequence.q, item.b, item.first_head, item.first_row);
    const Destination destination{min(item.sequence.q.len - item.first_row, args_.plan.grid.rows.size),
                                  at.row,
                                  at.head,
                                  at.outer,
                                  item.kv_head,
                                  item.is_part ? item.ticket : Destination::whole};
    if (tile.is(Tile::blank)) at.outer = -1;
    if (elected()) prefetch_slabs<Shared::key_slabs>(args_.q_map, at);
    Barrier& filled = shared_.q_loaded.acquire(tile.item);
    if (!elected()) return;
    shared_.destination(tile.item) = destination;
    filled.arrive_expecting(used_rows() * Shared::key_slabs * slab_row_bytes);
    load_slabs<Shared::rows, Shared::key_slabs>(shared_address(shared_.q[tile.item % Config::q_stages]), args_.q_map,
                                                at, filled, Eviction::first);
  }

  MASKL_INLINE void load_keys(const Tile& tile, u32 number) {
    const u32 stage = number % Config::stages;
    const Corner first_box = tile.is(Tile::stop) ? Corner{} : box_of(tile, my_first_row());
    Barrier& filled = shared_.k_loaded.acquire(number);
    Barrier& landed = Shared::is_fp8 ? shared_.k_landed[stage] : filled;
    if (tile.is(Tile::stop)) {
      if (elected()) landed.arrive();
      return;
    }
    const u32 bit_bytes = tile.is(Tile::has_bits) ? args_.plan.grid.rows.size * words_per_query * sizeof(u32) : 0;
    if (elected()) landed.arrive_expecting(landing_slabs<Config>(Shared::key_slabs) * slab_bytes + bit_bytes);
    load_tile<Shared::key_slabs>(tile, first_box, args_.k_map, shared_.k[stage], landed);
    if (bit_bytes == 0) return;
    // Consumers read bits by ordinary loads, which their release of the stage does not order before TMA's writes.
    fence_for_async_units();
    if (elected())
      load_bytes(shared_address(shared_.bits[stage]), stored_bits_at(args_.plan, tile.slot), bit_bytes, landed);
  }

  /// A weight of zero does not cancel a NaN, so values past a sequence's end must be cleared, unless the tensor ends
  /// there too and the copy has already done it. Keys need no such care: their scores are replaced.
  MASKL_INLINE void load_values(const Tile& tile, u32 number) {
    char* buffer = shared_.values_of(number);
    const i32 existing = shared_.stream.item(tile.item).sequence.kv.len - tile.first_column;
    const bool has_tail =
        !Shared::is_fp8 && existing > 0 && existing < keys && has_neighbours(args_.plan.grid.batch.kv);
    const Corner first_box = box_of(tile, my_first_row());

    Barrier& filled = shared_.v_loaded.acquire(number + 1);
    Barrier& landed =
        Shared::is_fp8 ? shared_.v_landed[number % Config::stages] : (has_tail ? shared_.v_landed[0] : filled);
    if (elected()) landed.arrive_expecting(landing_slabs<Config>(Shared::value_slabs) * slab_bytes);
    load_tile<Shared::value_slabs>(tile, first_box, args_.v_map, buffer, landed);
    if (!has_tail) return;
    landed.wait(tails_++ % 2);
    clear_tail<keys, Shared::value_slabs>(buffer, existing);
    if (elected()) filled.arrive();
  }

  /// Pages cut a tile into boxes, which the lanes look up.
  MASKL_INLINE i32 my_first_row() const { return Config::paged ? lane_index() * args_.box_keys : 0; }

  /// A box that holds no key of the sequence is aimed outside the tensor, as a page out of range is.
  MASKL_INLINE Corner box_of(const Tile& tile, i32 row) const {
    const Item& item = shared_.stream.item(tile.item);
    const KeyRows<Config::paged> rows{args_.pages, args_.plan.grid.batch.kv};
    const KeyRow key = rows.find(item.b, item.sequence.kv, tile.first_column + row);
    return {0, key.row, item.kv_head, !Config::paged && tile.is(Tile::blank) ? -1 : key.outer};
  }

  /// Calls load(row, box) in one lane, for each box that the lanes find. Starting a copy is a chain of slow
  /// instructions, and those chains overlap only between branches, so boxes go in batches.
  template <class Load>
  MASKL_INLINE void for_each_box(const Tile& tile, Corner mine, Load load) const {
    constexpr i32 batch = keys == tile_keys && Shared::warpgroups == 2 ? 8 : 4;  // As registers allow.
    mine.head = uniform(mine.head);
#pragma unroll 1
    for (i32 box = 0; box * args_.box_keys < keys;) {
      if (box > 0 && box % warp_size == 0) mine = box_of(tile, box * args_.box_keys + my_first_row());
      const auto has = [&](i32 boxes) { return (box + boxes) * args_.box_keys <= keys; };
      if (has(batch)) {
        box += load_batch<batch>(box, mine, load);
      } else if (has(batch / 2)) {
        box += load_batch<batch / 2>(box, mine, load);
      } else {
        box += load_batch<1>(box, mine, load);
      }
    }
  }

  /// Returns `count`.
  template <i32 count, class Load>
  MASKL_INLINE i32 load_batch(i32 first, Corner mine, Load load) const {
    Corner boxes[count];
#pragma unroll
    for (i32 i = 0; i < count; ++i) {
      boxes[i] = {0, __shfl_sync(all_lanes, mine.row, first + i), mine.head,
                  __shfl_sync(all_lanes, mine.outer, first + i)};
    }
    if (elected()) {
#pragma unroll
      for (i32 i = 0; i < count; ++i) load((first + i) * args_.box_keys, boxes[i]);
    }
    return count;
  }

  /// The first box is found before the wait for the buffer, which hides the read of the page table.
  template <i32 slabs>
  MASKL_INLINE void load_tile(const Tile& tile, Corner at, const TensorMap& map, char* buffer, Barrier& done) const {
    constexpr i32 landing = landing_slabs<Config>(slabs);
    constexpr i32 element_bytes = sizeof(typename Config::Stored);
    const u32 to = shared_address(buffer) + (slabs - landing) * slab_bytes;
    if constexpr (Config::paged) {
      for_each_box(tile, at, [&](i32 row, Corner box) {
        load_slabs<keys, landing, element_bytes>(to + row * slab_row_bytes, map, box, done, Eviction::last);
      });
    } else if (elected()) {
      load_slabs<keys, landing, element_bytes>(to, map, at, done, Eviction::last);
    }
  }

  const ForwardArguments& args_;
  Shared& shared_;
  u32 tails_ = 0;
};

}  // namespace maskl::device
