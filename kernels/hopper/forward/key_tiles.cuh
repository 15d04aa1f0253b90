// How one warp brings a tile of K or V into shared memory: by TMA, in one box or a box for each page, or if pages are
// too small for that to be quick by cp.async, a row at a time.
#pragma once

#include "abi/forward.h"
#include "attention/key_rows.cuh"
#include "hopper/forward/storage.cuh"
#include "hopper/tiles.cuh"
#include "ptx/cp_async.cuh"

namespace maskl::device {

/// Making one finds the rows, which hides the read of the page table behind the wait for a buffer.
template <class Config, i32 slabs>
class KeyTileCopy {
  using Stored = typename Config::Stored;
  static constexpr i32 keys = Config::tile_columns;
  static constexpr i32 landing = landing_slabs<Config>(slabs);
  static constexpr u32 slab_bytes = keys * slab_row_bytes;
  static constexpr bool has_spare_registers = Storage<Config>::producer_registers > 32;
  static constexpr i32 rounds = keys / warp_size;

 public:
  /// A box that holds no key of the sequence is aimed outside the tensor, as a page out of range is.
  MASKL_INLINE KeyTileCopy(const ForwardArguments& args, const Item& item, const Tile& tile)
      : args_(args),
        item_(item),
        first_key_(tile.first_column),
        kv_head_(uniform(item.kv_head)),
        found_(rows().find(item.b, item.sequence.kv, first_key_ + (Config::paged ? lane_index() * args.box_keys : 0))) {
    // The next tile is most often the one before this, and a warp that gathers has no time to wait for its pages.
    if (has_spare_registers && gathers())
      rows().prefetch(item.b, max(tile.first_column - keys + lane_index() * (keys / warp_size), 0));
    if (!Config::paged && tile.is(Tile::blank)) found_.outer = -1;
  }

  /// Then the rows past the sequence's end become zeros.
  MASKL_INLINE bool gathers() const { return Config::paged && args_.box_keys == 1; }

  /// `done` completes its phase when the tile has landed, and `more_bytes` of another copy.
  MASKL_INLINE void run(const TensorMap& map, const Strided& tensor, i32 dim, char* buffer, Barrier& done,
                        u32 more_bytes = 0) {
    char* to = buffer + (slabs - landing) * slab_bytes;
    if (gathers()) {
      gather(tensor, dim, to);
      if (elected()) done.arrive_expecting(more_bytes);
      return;
    }
    if (elected()) done.arrive_expecting(landing * slab_bytes + more_bytes);
    const auto load = [&](i32 row, KeyRow key) {
      load_slabs<keys, landing, sizeof(Stored)>(shared_address(to) + row * slab_row_bytes, map,
                                                {0, key.row, kv_head_, key.outer}, done, Eviction::last);
    };
    if constexpr (Config::paged) {
      for_each_box(load);
    } else if (elected()) {
      load(0, found_);
    }
  }

 private:
  MASKL_INLINE KeyRows<Config::paged> rows() const { return {args_.pages, args_.plan.grid.batch.kv}; }

  /// Calls load(row, box) in one lane, for each box that the lanes found. Starting a copy is a chain of slow
  /// instructions, and those chains overlap only between branches, so boxes go in batches.
  template <class Load>
  MASKL_INLINE void for_each_box(Load load) const {
    constexpr i32 batch = keys == tile_keys && has_spare_registers ? 8 : 4;
#pragma unroll 1
    for (i32 box = 0; box * args_.box_keys < keys;) {
      const auto has = [&](i32 boxes) { return (box + boxes) * args_.box_keys <= keys; };
      if (has(batch)) {
        box += load_batch<batch>(box, load);
      } else if (has(batch / 2)) {
        box += load_batch<batch / 2>(box, load);
      } else {
        box += load_batch<1>(box, load);
      }
    }
  }

  /// Returns `count`.
  template <i32 count, class Load>
  MASKL_INLINE i32 load_batch(i32 first, Load load) const {
    KeyRow boxes[count];
#pragma unroll
    for (i32 i = 0; i < count; ++i) boxes[i] = from_lane(found_, first + i);
    if (elected()) {
#pragma unroll
      for (i32 i = 0; i < count; ++i) load((first + i) * args_.box_keys, boxes[i]);
    }
    return count;
  }

  /// Eight lanes share a row.
  MASKL_INLINE void gather(const Strided& tensor, i32 dim, char* to) {
    constexpr i32 chunk_columns = chunk_bytes / sizeof(Stored);
    constexpr i32 rows_at_once = warp_size / slab_chunks;
    constexpr i32 in_flight = has_spare_registers ? 4 : 2;
    // Otherwise what follows from the lane is worked out before the loader's loop, and holds registers throughout it.
    u32 lane[1] = {threadIdx.x % warp_size};
    pin(lane);
    const i32 chunk = lane[0] % slab_chunks, my_row = lane[0] / slab_chunks;
    // The swizzle repeats every eight rows, so all other places lie at constant distances from these two.
    char* const places[2] = {to + swizzled<keys>(my_row, chunk), to + swizzled<keys>(my_row + rows_at_once, chunk)};
#pragma unroll 1
    for (i32 round = 0; round < rounds; ++round) {
      const i32 key = first_key_ + round * warp_size + lane[0];
      // Where registers allow, a round's rows are found during the round before.
      if (!has_spare_registers && round > 0) found_ = rows().find(item_.b, item_.sequence.kv, key);
      const Stored* mine = rows().template address<Stored>(tensor, found_, kv_head_);
      if (has_spare_registers && round + 1 < rounds) found_ = rows().find(item_.b, item_.sequence.kv, key + warp_size);
#pragma unroll in_flight
      for (i32 i = 0; i < warp_size / rows_at_once; ++i) {
        const Stored* from = from_lane(mine, i * rows_at_once + my_row);
        char* place = places[i % 2] + (round * warp_size + i / 2 * 8) * slab_row_bytes;
#pragma unroll
        for (i32 slab = 0; slab < landing; ++slab) {
          const i32 column = (slab * slab_chunks + chunk) * chunk_columns;
          const bool is_inside = (slab + 1) * slab_chunks * chunk_columns <= dim || column < dim;
          copy_chunk(reinterpret_cast<Stored*>(place + slab * slab_bytes), from + column, from != nullptr && is_inside);
        }
      }
    }
    commit_copies();
    wait_for_copies<0>();
    fence_for_async_units();
    __syncwarp();
  }

  const ForwardArguments& args_;
  const Item& item_;
  const i32 first_key_;
  const i32 kv_head_;
  KeyRow found_;  ///< This lane's box, or its next row.
};

}  // namespace maskl::device
