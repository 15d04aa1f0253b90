// The warps that follow the stream of tiles and start their copies.
#pragma once

#include "hopper/forward/key_tiles.cuh"
#include "hopper/forward/table_tile.cuh"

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
    if (!Shared::converts && elected()) shared_.v_loaded.filled[0].arrive();
    follow([&](const Tile& tile, u32 number) { load_values(tile, number); });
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

  /// One warp does it all.
  MASKL_INLINE void run_all() {
    static_assert(!Score::loads_tile);
    clear_spare_rows();
    follow([&](const Tile& tile, u32 number) {
      load_keys(tile, number);
      // A single Q buffer is freed only by the previous tile's product, which V must not wait for.
      constexpr bool q_waits = Config::q_stages == 1 && !Config::q_in_registers;
      if (!q_waits) load_queries(tile);
      // V is used a round after K, so its stages are freed that much later.
      constexpr u32 lag = Config::value_landings == 0 ? 1 : 0;
      if (lag == 0 || number > 0) load_values(shared_.stream.tile(number - lag), number - lag);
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
                                  item.b,
                                  item.kv_head,
                                  item.is_part ? item.ticket : Destination::whole};
    if (tile.is(Tile::blank)) at.outer = -1;
    if constexpr (rows_are_ordered) {
      const OrderedRows rows{
          args_.q, args_.q_map, Config::head_dim, at, args_.plan.grid.rows.size, args_.work.heads_per_item};
      if (Config::q_stages == 1) rows.prefetch_boxes<Shared::key_slabs>();
      Barrier& filled = shared_.q_loaded.acquire(tile.item);
      if (elected()) shared_.destination(tile.item) = destination;
      char* buffer = shared_.q[tile.item % Config::q_stages];
      return finish_ordered(rows.start<Shared::rows, Shared::key_slabs>(buffer, filled, Eviction::first), filled);
    }
    if (elected()) prefetch_slabs<Shared::key_slabs, sizeof(typename Config::Query)>(args_.q_map, at);
    Barrier& filled = shared_.q_loaded.acquire(tile.item);
    if (!elected()) return;
    shared_.destination(tile.item) = destination;
    filled.arrive_expecting(used_rows() * Shared::key_slabs * slab_row_bytes);
    load_slabs<Shared::rows, Shared::key_slabs, sizeof(typename Config::Query)>(
        shared_address(shared_.q[tile.item % Config::q_stages]), args_.q_map, at, filled, Eviction::first);
  }

  MASKL_INLINE void load_keys(const Tile& tile, u32 number) {
    const auto acquire = [&]() -> Barrier& {
      if constexpr (!Shared::widens) return shared_.k_loaded.acquire(number);
      if (Config::key_landings == 0) shared_.k_loaded.acquire(number);
      return shared_.k_landed.acquire(number);
    };
    if (tile.is(Tile::stop)) return arrive_once(acquire());
    // Bits go into K's stage, so whoever fills that loads them.
    const bool has_bits = !Shared::widens && tile.is(Tile::has_bits);
    const KeyTileCopy<Config, Config::head_dim> copy(args_, shared_.stream.item(tile.item), tile);
    copy.run(args_.k_map, args_.k, shared_.landed_keys(number), acquire, has_bits ? bit_bytes_of(args_.plan) : 0);
    const u32 stage = number % Config::stages;
    if (has_bits) load_bits(args_.plan, tile, shared_.bits[stage], shared_.k_loaded.filled[stage]);
  }

  /// A weight of zero does not cancel a NaN, so values past a sequence's end must be cleared, unless the tensor ends
  /// there too and the copy has already done it. Keys need no such care: their scores are replaced.
  MASKL_INLINE void load_values(const Tile& tile, u32 number) {
    if (tile.is(Tile::stop)) {
      if (Shared::multiplies_e4m3) arrive_once(shared_.v_landed.acquire(number));
      return;
    }
    const Item& item = shared_.stream.item(tile.item);
    const KeyTileCopy<Config, Config::value_dim> copy(args_, item, tile);
    const i32 existing = item.sequence.kv.len - tile.first_column;
    const bool has_tail = !Shared::converts && !copy.gathers() && existing > 0 && existing < keys &&
                          has_neighbours(args_.plan.grid.batch.kv);
    copy.run(args_.v_map, args_.v, shared_.landed_values(number), [&]() -> Barrier& {
      if (Config::value_landings > 0) return shared_.v_landed.acquire(number);
      Barrier& filled = shared_.v_loaded.acquire(number + 1);
      if (Shared::converts) return shared_.v_landed.acquire(number);
      return has_tail ? shared_.v_landed.filled[0] : filled;
    });
    if (!has_tail) return;
    shared_.v_landed.filled[0].wait(shared_.tails_cleared % 2);
    clear_tail<keys, Shared::value_slabs>(shared_.values_of(number), existing);
    if (elected()) ++shared_.tails_cleared, shared_.v_loaded.filled[(number + 1) % Config::value_stages].arrive();
    __syncwarp();
  }

  static MASKL_INLINE void arrive_once(Barrier& barrier) {
    if (elected()) barrier.arrive();
  }

  const ForwardArguments& args_;
  const typename Score::Data& score_;
  Shared& shared_;
};

}  // namespace maskl::device
