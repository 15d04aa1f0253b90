// The warp that starts the backward kernel's copies: K and V for each item, then Q, dO and statistics for each step.
// It also takes each step's turn at dQ, or without turns sends the place of its sums along with the queries.
#pragma once

#include "hopper/backward/table_tile.cuh"
#include "hopper/backward/turns.cuh"
#include "hopper/tiles.cuh"
#include "plan/tile_bits.cuh"

namespace maskl::device {

template <class Config, class Score>
class BackwardLoader {
  using Shared = BackwardStorage<Config>;
  static_assert(turn_slots >= 2 * Config::stages, "consumers read a step's share until the next one ends");

 public:
  MASKL_INLINE BackwardLoader(const BackwardArguments& args, const typename Score::Data& score, Shared& shared)
      : args_(args), score_(score), shared_(shared) {}

  MASKL_INLINE void run() {
    for (u32 number = 0;; ++number) {
      shared_.stream.described.wait(number);
      const Tile tile = shared_.stream.tile(number);
      if (tile.is(Tile::stop)) {
        Barrier& filled = shared_.queries_loaded.acquire(number);
        if (elected()) filled.arrive();
      } else {
        // A single buffer of keys is freed by the previous step, which queries need not wait for.
        if (tile.is(Tile::first) && Shared::key_stages > 1) load_keys(tile.item);
        load_queries(tile, number);
        if (tile.is(Tile::first) && Shared::key_stages == 1) load_keys(tile.item);
        if constexpr (Score::has_tile) prefetch_table(tile);
      }
      StepTable<Config, Score>(shared_, number).start_loading(args_, score_, tile);
      __syncwarp();
      shared_.stream.described.release(number);
      const bool dq_is_late = !Shared::is_wide && !tile.is(Tile::stop | (Shared::is_deep ? Tile::last : 0));
      const u32 end = dq_is_late ? number : number + 1;
#pragma unroll 1
      for (; Config::takes_turns && turns_ < end; ++turns_) give_turn<Config>(args_, shared_, turns_);
      if (tile.is(Tile::stop)) return;
    }
  }

 private:
  MASKL_INLINE void load_keys(u32 number) {
    const Item& item = shared_.stream.item(number);
    const Extent& keys = item.sequence.kv;
    const Corner at = corner_of(args_.batch.kv, keys, item.b, item.kv_head, item.first_row);
    if constexpr (rows_are_ordered) {
      const OrderedRows k{args_.k, args_.k_map, Config::head_dim, at, Shared::keys};
      return load_ordered_pair<Shared::keys>(
          shared_.k[number % Shared::key_stages], k, shared_.v[number % Shared::key_stages],
          {args_.v, args_.v_map, Config::value_dim, at, Shared::keys, 1, k.my_tokens},
          shared_.keys_loaded.acquire(number));
    }
    load_pair<Shared::keys>(shared_.k[number % Shared::key_stages], args_.k_map, shared_.v[number % Shared::key_stages],
                            args_.v_map, at, has_neighbours(args_.batch.kv) ? keys.len - item.first_row : Shared::keys,
                            shared_.keys_loaded.acquire(number));
  }

  MASKL_INLINE void load_queries(const Tile& tile, u32 number) {
    const Item& item = shared_.stream.item(tile.item);
    const Extent& queries = item.sequence.q;
    const i32 head = item.first_head + tile.head_in_item();
    const Corner at = corner_of(args_.batch.q, queries, item.b, head, tile.first_column);
    const i64 block = query_block<Shared::step_queries>(args_, item.b, head, queries, tile.first_column);
    constexpr u32 bytes = sizeof(StatisticsFor<Config>);
    const void* statistics = &statistics_of<Config>(args_, block);
    const i32 kept = has_neighbours(args_.batch.q) ? queries.len - tile.first_column : Shared::step_queries;
    // Consumers read these themselves. Fetching Q and dO early too was slower.
    constexpr u32 bit_words = Shared::keys * words_per_query;
    if (tile.is(Tile::has_bits) && elected())
      prefetch_bytes(stored_bits_at(args_.plan, tile.slot), bit_words * sizeof(u32));
    const OrderedRows ordered{args_.q, args_.q_map, Config::head_dim, at,
                              rows_are_ordered && !tile.is(Tile::blank) ? Shared::step_queries : 0};
    __syncwarp();
    const u32 stage = number % Config::stages;
    Barrier& filled = shared_.queries_loaded.acquire(number);
    if (!Config::takes_turns && elected()) {
      const i32 rows = min(queries.len - tile.first_column, Shared::step_queries);
      shared_.turns[number % turn_slots].share =
          tile.is(Tile::blank) ? DqShare{} : DqShare(sums_at<Config>(args_, block, 0, 0), DqRole::adds, rows);
    }
    if (tile.is(Tile::blank)) {
      if (elected()) filled.arrive();
      return;
    }
    if (elected()) {
      filled.expect(bytes);
      load_bytes(shared_address(&shared_.statistics[stage]), statistics, bytes, filled);
    }
    if constexpr (rows_are_ordered) {
      return load_ordered_pair<Shared::step_queries>(
          shared_.q[stage], ordered, shared_.d_out[stage],
          {args_.d_out, args_.d_out_map, Config::value_dim, at, Shared::step_queries, 1, ordered.my_tokens}, filled);
    }
    load_pair<Shared::step_queries>(shared_.q[stage], args_.q_map, shared_.d_out[stage], args_.d_out_map, at, kept,
                                    filled);
  }

  /// A table by query and key has no stages to be loaded into early, so this brings a step's entries into L2.
  MASKL_INLINE void prefetch_table(const Tile& tile) const {
    const Item& item = shared_.stream.item(tile.item);
    const Context c = context_of(args_.batch, item.b, item.first_head + tile.head_in_item(), item.sequence);
    const auto table =
        Score::tile_view(score_, c, c.sequence.q.offset + tile.first_column, c.sequence.kv.offset + item.first_row);
    const i32 keys = min(Shared::keys, c.sequence.kv.len - item.first_row);
    constexpr i32 line_keys = 128 / sizeof(*table.data);
    if (table.key_stride != 1) return;
#pragma unroll 1
    for (i32 query = lane_index(); query < min(Shared::step_queries, c.sequence.q.len - tile.first_column);
         query += warp_size) {
#pragma unroll 1
      for (i32 key = 0; key < keys + line_keys - 1; key += line_keys) {
        const auto entries = table.entries(min(key, keys - 1));
        if (table.row(query) < entries.len)
          prefetch_line(reinterpret_cast<const void*>(entries.address + table.row(query) * entries.stride_bytes));
      }
    }
  }

  template <i32 rows>
  MASKL_INLINE void load_ordered_pair(char* first, const OrderedRows& of_first, char* second,
                                      const OrderedRows& of_second, Barrier& filled) {
    bool gathers = of_first.start<rows, Shared::slabs>(first, filled, Eviction::normal);
    gathers |= of_second.start<rows, Shared::value_slabs>(second, filled, Eviction::normal);
    finish_ordered(gathers, filled);
  }

  /// Loads the same rows of two tensors. Those from `kept` on become zeros.
  template <i32 rows>
  MASKL_INLINE void load_pair(char* first, const TensorMap& first_map, char* second, const TensorMap& second_map,
                              Corner at, i32 kept, Barrier& filled) {
    Barrier& landed = kept < rows ? shared_.landed : filled;
    if (elected()) {
      landed.arrive_expecting(rows * (Shared::slabs + Shared::value_slabs) * slab_row_bytes);
      load_slabs<rows, Shared::slabs>(shared_address(first), first_map, at, landed, Eviction::normal);
      load_slabs<rows, Shared::value_slabs>(shared_address(second), second_map, at, landed, Eviction::normal);
    }
    if (kept >= rows) return;
    landed.wait(tails_++ % 2);
    clear_tail<rows, Shared::slabs>(first, kept);
    clear_tail<rows, Shared::value_slabs>(second, kept);
    if (elected()) filled.arrive();
  }

  const BackwardArguments& args_;
  const typename Score::Data& score_;
  Shared& shared_;
  u32 tails_ = 0;
  u32 turns_ = 0;
};

}  // namespace maskl::device
