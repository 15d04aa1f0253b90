// The warp that starts the backward kernel's copies: K and V for each item, then Q, dO and statistics for each step.
#pragma once

#include "attention/backward/dq_sums.cuh"
#include "hopper/backward/storage.cuh"
#include "hopper/tiles.cuh"
#include "plan/tile_bits.cuh"

namespace maskl::device {

template <class Config>
class BackwardLoader {
  using Shared = BackwardStorage<Config>;

 public:
  MASKL_INLINE BackwardLoader(const BackwardArguments& args, Shared& shared) : args_(args), shared_(shared) {}

  MASKL_INLINE void run() {
    for (u32 number = 0;; ++number) {
      shared_.stream.described.wait(number);
      const Tile tile = shared_.stream.tile(number);
      if (tile.is(Tile::stop)) {
        Barrier& filled = shared_.queries_loaded.acquire(number);
        if (elected()) filled.arrive();
        return;
      }
      // A single buffer of keys is freed by the previous step, which queries need not wait for.
      if (tile.is(Tile::first) && Shared::key_stages > 1) load_keys(tile.item);
      load_queries(tile, number);
      if (tile.is(Tile::first) && Shared::key_stages == 1) load_keys(tile.item);
      __syncwarp();
      shared_.stream.described.release(number);
    }
  }

 private:
  MASKL_INLINE void load_keys(u32 number) {
    const Item& item = shared_.stream.item(number);
    const Extent& keys = item.sequence.q;
    const Corner at = corner_of(args_.batch.kv, keys, item.b, item.kv_head, item.first_row);
    load_pair<Shared::keys>(shared_.k[number % Shared::key_stages], args_.k_map, shared_.v[number % Shared::key_stages],
                            args_.v_map, at, has_neighbours(args_.batch.kv) ? keys.len - item.first_row : Shared::keys,
                            shared_.keys_loaded.acquire(number));
  }

  MASKL_INLINE void load_queries(const Tile& tile, u32 number) {
    const Item& item = shared_.stream.item(tile.item);
    const Extent& queries = item.sequence.kv;
    const i32 head = item.first_head + tile.head_in_item();
    const Corner at = corner_of(args_.batch.q, queries, item.b, head, tile.first_column);
    const i64 block = query_block<Shared::step_queries>(args_, item.b, head, queries, tile.first_column);
    constexpr u32 bytes = sizeof(StatisticsFor<Config>);
    const void* statistics = &statistics_of<Config>(args_, block);
    const i32 kept = has_neighbours(args_.batch.q) ? queries.len - tile.first_column : Shared::step_queries;
    const i32 warp = lane_index();
    if (warp < Config::warps) {
      float* sums = sums_at<Config>(args_, block, Shared::first_dq_row(warp), Shared::first_dq_column(warp));
      shared_.dq_sums[number % (2 * Config::stages)][warp] = tile.is(Tile::blank) ? nullptr : sums;
    }
    __syncwarp();
    // Consumers read these themselves. Fetching Q and dO early too was slower.
    constexpr u32 bit_words = Shared::keys * words_per_query;
    if (tile.is(Tile::has_bits) && elected())
      prefetch_bytes(stored_bits_at(args_.plan, tile.slot), bit_words * sizeof(u32));
    __syncwarp();
    const u32 stage = number % Config::stages;
    Barrier& filled = shared_.queries_loaded.acquire(number);
    if (tile.is(Tile::blank)) {
      if (elected()) filled.arrive();
      return;
    }
    if (elected()) {
      filled.expect(bytes);
      load_bytes(shared_address(&shared_.statistics[stage]), statistics, bytes, filled);
    }
    load_pair<Shared::step_queries>(shared_.q[stage], args_.q_map, shared_.d_out[stage], args_.d_out_map, at, kept,
                                    filled);
  }

  /// Loads the same rows of two tensors. Those from `kept` on become zeros.
  template <i32 rows>
  MASKL_INLINE void load_pair(char* first, const TensorMap& first_map, char* second, const TensorMap& second_map,
                              Corner at, i32 kept, Barrier& filled) {
    Barrier& landed = kept < rows ? shared_.landed : filled;
    if (elected()) {
      landed.arrive_expecting(2 * rows * Shared::slabs * slab_row_bytes);
      load_slabs<rows, Shared::slabs>(shared_address(first), first_map, at, landed, Eviction::normal);
      load_slabs<rows, Shared::slabs>(shared_address(second), second_map, at, landed, Eviction::normal);
    }
    if (kept >= rows) return;
    landed.wait(tails_++ % 2);
    clear_tail<rows, Shared::slabs>(first, kept);
    clear_tail<rows, Shared::slabs>(second, kept);
    if (elected()) filled.arrive();
  }

  const BackwardArguments& args_;
  Shared& shared_;
  u32 tails_ = 0;
};

}  // namespace maskl::device
