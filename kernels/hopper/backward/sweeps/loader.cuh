// The warp that starts the sweeping kernel's copies: what each item holds, and each step's statistics and slabs.
#pragma once

#include "hopper/backward/sweeps/storage.cuh"
#include "hopper/tiles.cuh"

namespace maskl::device {

template <class Config>
class SweepLoader {
  using Shared = SweepStorage<Config>;
  static constexpr i32 tokens = Shared::tokens;

  /// A tile's tokens on one side.
  struct Side {
    const TensorMap* of_scores;   ///< K or Q
    const TensorMap* of_weights;  ///< V or dO
    Corner at;
    i32 kept;  ///< The rows from here on must become zeros.
  };

 public:
  MASKL_INLINE SweepLoader(const BackwardArguments& args, Shared& shared) : args_(args), shared_(shared) {}

  MASKL_INLINE void run() {
    for (u32 number = 0;; ++number) {
      shared_.stream.described.wait(number);
      const Tile& tile = shared_.stream.tile(number);
      const u32 flags = uniform(tile.flags);
      Barrier& filled = shared_.step_loaded.acquire(number);
      if ((flags & (Tile::stop | Tile::blank)) == 0) {
        load_statistics(tile, shared_.statistics[number % Shared::step_stages], filled);
        // Whichever has room first goes first.
        if ((flags & Tile::first) != 0 && !Shared::holds_two_steps) load_held(tile);
        load_streamed(tile);
        if ((flags & Tile::first) != 0 && Shared::holds_two_steps) load_held(tile);
      } else if (elected()) {
        filled.arrive();
      }
      __syncwarp();
      shared_.stream.described.release(number);
      if ((flags & Tile::stop) != 0) return;
    }
  }

 private:
  MASKL_INLINE bool holds_queries(const Tile& tile) const { return shared_.sweep_of(tile) == Sweep::queries; }

  MASKL_INLINE Side side_of(const Tile& tile, bool is_held) const {
    const Item& item = shared_.stream.item(tile.item);
    const bool of_queries = is_held == holds_queries(tile);
    const Axis& axis = of_queries ? args_.batch.q : args_.batch.kv;
    const Extent& extent = of_queries ? item.sequence.q : item.sequence.kv;
    const i32 first = is_held ? item.first_row : tile.first_column;
    return {of_queries ? &args_.q_map : &args_.k_map, of_queries ? &args_.d_out_map : &args_.v_map,
            corner_of(axis, extent, item.b, of_queries ? item.first_head + tile.head_in_item() : item.kv_head, first),
            has_neighbours(axis) ? extent.len - first : tokens};
  }

  MASKL_INLINE void load_statistics(const Tile& tile, StatisticsFor<Config>& to, Barrier& filled) const {
    const Item& item = shared_.stream.item(tile.item);
    const i64 block = query_block<tokens>(args_, item.b, item.first_head + tile.head_in_item(), item.sequence.q,
                                          holds_queries(tile) ? item.first_row : tile.first_column);
    if (elected()) {
      filled.arrive_expecting(sizeof(to));
      load_bytes(shared_address(&to), &statistics_of<Config>(args_, block), sizeof(to), filled);
    }
  }

  MASKL_INLINE void load_held(const Tile& tile) {
    const Side side = side_of(tile, true);
    const bool needs_both = shared_.sweep_of(tile) != Sweep::values;
    Barrier& filled = shared_.held_loaded.acquire(items_++);
    Barrier& landed = side.kept < tokens ? shared_.landed : filled;
    if (elected()) {
      landed.arrive_expecting((needs_both ? Shared::step_slabs : Shared::key_slabs) * Shared::slab_bytes);
      load_slabs<tokens, Shared::key_slabs>(shared_address(shared_.held), *side.of_scores, side.at, landed,
                                            Eviction::normal);
      if (needs_both) {
        load_slabs<tokens, Shared::value_slabs>(shared_address(shared_.held[Shared::key_slabs]), *side.of_weights,
                                                side.at, landed, Eviction::normal);
      }
    }
    if (side.kept >= tokens) return;
    landed.wait(tails_++ % 2);
    clear_tail<tokens, Shared::step_slabs>(shared_.held[0], side.kept);
    if (elected()) filled.arrive();
  }

  MASKL_INLINE void load_streamed(const Tile& tile) {
    const Side side = side_of(tile, false);
    const bool weights_first = Shared::sums_both || shared_.sweep_of(tile) != Sweep::values;
#pragma unroll 1
    for (i32 tensor = 0; tensor < 2; ++tensor) {
      const bool of_weights = (tensor == 0) == weights_first;
      stream(of_weights ? *side.of_weights : *side.of_scores, of_weights ? Shared::value_slabs : Shared::key_slabs,
             side.at, side.kept);
    }
  }

  MASKL_INLINE void stream(const TensorMap& map, u32 slabs, Corner at, i32 kept) {
    const bool has_tail = kept < tokens;
    const u32 first = slabs_;
    if (has_tail && elected()) shared_.landed.arrive_expecting(slabs * Shared::slab_bytes);
#pragma unroll 1
    for (; slabs_ != first + slabs; ++slabs_, at.column += slab_columns) {
      Barrier& filled = shared_.slab_loaded.acquire(slabs_);
      if (elected()) {
        if (!has_tail) filled.arrive_expecting(Shared::slab_bytes);
        load_box(shared_address(shared_.slab(slabs_)), map, at, has_tail ? shared_.landed : filled, Eviction::normal);
      }
    }
    if (!has_tail) return;
    shared_.landed.wait(tails_++ % 2);
#pragma unroll 1
    for (u32 slab = first; slab != slabs_; ++slab) {
      clear_tail<tokens, 1>(shared_.slab(slab), kept);
      if (elected()) shared_.slab_loaded.filled[slab % Config::stages].arrive();
    }
  }

  const BackwardArguments& args_;
  Shared& shared_;
  u32 items_ = 0;
  u32 slabs_ = 0;
  u32 tails_ = 0;
};

}  // namespace maskl::device
