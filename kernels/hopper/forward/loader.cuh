// The warps that follow the stream of tiles and start their copies.
#pragma once

#include "hopper/forward/key_tiles.cuh"
#include "hopper/forward/table_tile.cuh"
#include "plan/tile_bits.cuh"

namespace maskl::device {

template <class Config, class Score>
class Loader {
  using Shared = Storage<Config>;
  static constexpr i32 keys = Shared::keys;

 public:
  MASKL_INLINE Loader(const ForwardArguments& args, const typename Score::Data& score, Shared& shared)
      : args_(args), score_(score), shared_(shared) {}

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
    clear_spare_rows();
    follow([&](const Tile& tile, u32 number) {
      load_queries(tile);
      if constexpr (Score::loads_tile) {
        if (!tile.is(Tile::stop)) load_table_tile<Config, Score>(args_, score_, shared_, tile, number);
      }
    });
  }

  /// One warp does it all, in the order of need: K of a tile, Q if it opens an item, then V of the tile before.
  MASKL_INLINE void run_all() {
    static_assert(!Score::loads_tile);
    clear_spare_rows();
    follow([&](const Tile& tile, u32 number) {
      load_keys(tile, number);
      // A single Q buffer is freed only by the previous tile's product, which V must not wait for.
      constexpr bool q_waits = Config::q_stages == 1 && !Config::q_in_registers;
      if (!q_waits) load_queries(tile);
      if (number > 0) load_values(shared_.stream.tile(number - 1), number - 1);
      if (q_waits) load_queries(tile);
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
  MASKL_INLINE void clear_spare_rows() {
    if (used_rows() == Shared::rows) return;
    for (char* queries : shared_.q) clear_tail<Shared::rows, Shared::key_slabs>(queries, used_rows());
    for (i32 stage = 0; stage < static_cast<i32>(Config::table_stages); ++stage) {
      clear_tail<Shared::rows, Shared::table_slabs>(shared_.table_of(stage), used_rows());
    }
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
    const auto acquire = [&]() -> Barrier& {
      Barrier& filled = shared_.k_loaded.acquire(number);
      return Shared::is_fp8 ? shared_.k_landed[stage] : filled;
    };
    if (tile.is(Tile::stop)) {
      Barrier& landed = acquire();
      if (elected()) landed.arrive();
      return;
    }
    KeyTileCopy<Config, Shared::key_slabs> copy(args_, shared_.stream.item(tile.item), tile);
    Barrier& landed = acquire();
    const u32 bit_bytes = tile.is(Tile::has_bits) ? args_.plan.grid.rows.size * words_per_query * sizeof(u32) : 0;
    copy.run(args_.k_map, args_.k, Config::head_dim, shared_.k[stage], landed, bit_bytes);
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
    const Item& item = shared_.stream.item(tile.item);
    KeyTileCopy<Config, Shared::value_slabs> copy(args_, item, tile);
    const i32 existing = item.sequence.kv.len - tile.first_column;
    const bool has_tail = !Shared::is_fp8 && !copy.gathers() && existing > 0 && existing < keys &&
                          has_neighbours(args_.plan.grid.batch.kv);

    Barrier& filled = shared_.v_loaded.acquire(number + 1);
    Barrier& landed =
        Shared::is_fp8 ? shared_.v_landed[number % Config::stages] : (has_tail ? shared_.v_landed[0] : filled);
    copy.run(args_.v_map, args_.v, Config::value_dim, buffer, landed);
    if (!has_tail) return;
    landed.wait(shared_.tails_cleared % 2);
    clear_tail<keys, Shared::value_slabs>(buffer, existing);
    if (elected()) ++shared_.tails_cleared, filled.arrive();
    __syncwarp();
  }

  const ForwardArguments& args_;
  const typename Score::Data& score_;
  Shared& shared_;
};

}  // namespace maskl::device
