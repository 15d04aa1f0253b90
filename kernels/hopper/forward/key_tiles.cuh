// How one warp brings a tile of K or V into shared memory: by TMA, in one box or a box for each page, or if pages are
// too small for that to be quick by cp.async, a row at a time.
#pragma once

#include "abi/forward.h"
#include "attention/key_rows.cuh"
#include "hopper/forward/storage.cuh"
#include "hopper/tiles.cuh"
#include "plan/tile_bits.cuh"
#include "ptx/cp_async.cuh"

namespace maskl::device {

/// Otherwise what follows from the lane is worked out before a warp's loop, and holds registers throughout it.
MASKL_INLINE u32 pinned_lane() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

MASKL_INLINE u32 bit_bytes_of(const Plan& plan) { return plan.grid.rows.size * words_per_query * sizeof(u32); }

/// Called by a whole warp, once `done` expects them.
MASKL_INLINE void load_bits(const Plan& plan, const Tile& tile, u32* to, Barrier& done) {
  // Consumers read bits by ordinary loads, which their release of the stage does not order before TMA's writes.
  fence_for_async_units();
  if (elected()) load_bytes(shared_address(to), stored_bits_at(plan, tile.slot), bit_bytes_of(plan), done);
}

/// Of rows that have `dim` elements.
template <class Config, i32 dim>
class KeyTileCopy {
  using Stored = typename Config::Stored;
  static constexpr i32 keys = Config::tile_columns;
  static constexpr i32 slabs = slabs_of<Stored>(dim);
  static constexpr u32 slab_bytes = keys * slab_row_bytes;
  static constexpr bool has_spare_registers = Storage<Config>::producer_registers > 32;
  static constexpr i32 rounds = keys / warp_size;
  static constexpr i32 chunk_columns = chunk_bytes / sizeof(Stored);
  static constexpr i32 rows_at_once = warp_size / slab_chunks;
  /// What most engines use. Each of a loader's instructions delays the consumers beside it, so it has a shorter way.
  static constexpr i32 usual_page = 16;

 public:
  MASKL_INLINE KeyTileCopy(const ForwardArguments& args, const Item& item, const Tile& tile)
      : args_(args), item_(item), first_key_(tile.first_column), is_blank_(tile.is(Tile::blank)) {}

  /// Then the rows past the sequence's end become zeros.
  MASKL_INLINE bool gathers() const { return Config::paged && args_.box_keys == 1; }

  /// acquire() waits until `to` is free, which hides the read of the page table. The barrier that it returns completes
  /// its phase when the tile has landed, and `more_bytes` of another copy.
  template <class Acquire>
  MASKL_INLINE void run(const TensorMap& map, const Strided& tensor, char* to, Acquire acquire,
                        u32 more_bytes = 0) const {
    if (gathers()) {
      u32 offsets[rounds];
      const bool are_near = find_offsets(tensor, offsets);
      Barrier& done = acquire();
      if (are_near) {
        gather_near(tensor, offsets, to);
      } else {
        gather_any(tensor, to);
      }
      return done.arrive_after_copies(more_bytes);
    }
    // A box that holds no key of the sequence is aimed outside the tensor, as a page out of range is.
    KeyRow found = find(Config::paged ? lane_index() * args_.box_keys : 0);
    if (!Config::paged && is_blank_) found.outer = -1;
    const i32 kv_head = uniform(item_.kv_head);
    if constexpr (rows_are_ordered) {
      const OrderedRows ordered{tensor, map, dim, {0, first_key_, kv_head, found.outer}, keys};
      Barrier& done = acquire();
      return finish_ordered(ordered.start<keys, slabs>(to, done, Eviction::last), done, more_bytes);
    }
    Barrier& done = acquire();
    if (elected()) done.arrive_expecting(slabs * slab_bytes + more_bytes);
    const auto load = [&](i32 row, KeyRow key) {
      load_slabs<keys, slabs, sizeof(Stored)>(shared_address(to) + row * slab_row_bytes, map,
                                              {0, key.row, kv_head, key.outer}, done, Eviction::last);
    };
    if (!Config::paged || args_.box_keys == keys) {
      if (Config::paged) found = {uniform(found.outer), uniform(found.row)};
      if (elected()) load(0, found);
    } else if (args_.pages.page_size == usual_page) {
      load_usual_pages(found.outer, load);
    } else {
      for_each_box(found, load);
    }
  }

 private:
  MASKL_INLINE KeyRows<Config::paged> rows() const { return {args_.pages, args_.plan.grid.batch.kv}; }
  MASKL_INLINE KeyRow find(i32 row) const { return rows().find(item_.b, item_.sequence.kv, first_key_ + row); }

  template <class Load>
  MASKL_INLINE void load_usual_pages(i32 found, Load load) const {
    // More at once would not fit the uniform registers.
    constexpr i32 batch = keys % 64 == 0 ? 4 : 2;
#pragma unroll
    for (i32 first = 0; first < keys / usual_page; first += batch) {
      i32 pages[batch];
#pragma unroll
      for (i32 i = 0; i < batch; ++i) pages[i] = from_lane(found, first + i);
      if (elected()) {
#pragma unroll
        for (i32 i = 0; i < batch; ++i) load((first + i) * usual_page, {pages[i], 0});
      }
    }
  }

  /// Calls load(row, box) in one lane, for each box that the lanes found. Starting a copy is a chain of slow
  /// instructions, and those chains overlap only between branches, so boxes go in batches.
  template <class Load>
  MASKL_INLINE void for_each_box(KeyRow found, Load load) const {
#pragma unroll 1
    for (i32 box = 0; box * args_.box_keys < keys;) {
      const auto has = [&](i32 boxes) { return (box + boxes) * args_.box_keys <= keys; };
      if (has(4)) {
        box += load_batch<4>(found, box, load);
      } else if (has(2)) {
        box += load_batch<2>(found, box, load);
      } else {
        box += load_batch<1>(found, box, load);
      }
    }
  }

  /// Returns `count`.
  template <i32 count, class Load>
  MASKL_INLINE i32 load_batch(KeyRow found, i32 first, Load load) const {
    KeyRow boxes[count];
#pragma unroll
    for (i32 i = 0; i < count; ++i) boxes[i] = from_lane(found, first + i);
    if (elected()) {
#pragma unroll
      for (i32 i = 0; i < count; ++i) load((first + i) * args_.box_keys, boxes[i]);
    }
    return count;
  }

  /// A lane finds one row of every 32, in chunks from its head's first. Returns whether all exist, and 32 bits hold
  /// their offsets.
  MASKL_INLINE bool find_offsets(const Strided& tensor, u32 (&offsets)[rounds]) const {
    const Pages& pages = args_.pages;
    const u64 page_chunks = static_cast<u64>(tensor.outer_stride) / chunk_columns;
    const u64 row_chunks = static_cast<u64>(tensor.row_stride) / chunk_columns;
    KeyRow found[rounds];
    if (pages.page_size == 1) {
      const i32* entry = pages.data + item_.b * pages.sequence_stride + (first_key_ + lane_index()) * pages.page_stride;
      if (first_key_ + keys > item_.sequence.kv.len) return false;
#pragma unroll
      for (i32 round = 0; round < rounds; ++round)
        found[round] = {__ldg(entry + round * warp_size * pages.page_stride), 0};
    } else {
#pragma unroll
      for (i32 round = 0; round < rounds; ++round) found[round] = find(round * warp_size + lane_index());
    }
    u32 highest_page = 0;
#pragma unroll
    for (i32 round = 0; round < rounds; ++round) {
      highest_page = max(highest_page, static_cast<u32>(found[round].outer));
      offsets[round] =
          found[round].outer * static_cast<u32>(page_chunks) + found[round].row * static_cast<u32>(row_chunks);
    }
    return args_.pools_are_near && !uniform(highest_page >= static_cast<u32>(pages.page_count));
  }

  /// Eight lanes share a row. Calls copy(place, column, is_inside) for a lane's chunk of each slab.
  template <class Copy>
  static MASKL_INLINE void for_each_chunk(char* place, u32 chunk, Copy copy) {
#pragma unroll
    for (i32 slab = 0; slab < slabs; ++slab) {
      const u32 first = slab * slab_chunks * chunk_columns;
      copy(reinterpret_cast<Stored*>(place + slab * slab_bytes), first,
           first + slab_chunks * chunk_columns <= dim || first + chunk * chunk_columns < dim);
    }
  }

  /// Nothing waits for the copies, so that the next tile's rows are found while they fly.
  MASKL_INLINE void gather_near(const Strided& tensor, const u32 (&offsets)[rounds], char* to) const {
    constexpr i32 batch = has_spare_registers ? 4 : 2;
    const u32 lane = pinned_lane(), chunk = lane % slab_chunks, my_row = lane / slab_chunks;
    const uint4* origin = reinterpret_cast<const uint4*>(row_of<Stored>(tensor, 0, item_.kv_head, 0)) + chunk;
    // Unless it is opaque, ptxas adds its parts to each offset apart.
    origin = from_lane(origin, lane);
    // The swizzle repeats every eight rows, so all other places lie at constant distances from these two.
    char* const places[2] = {to + swizzled<keys>(my_row, chunk), to + swizzled<keys>(my_row + rows_at_once, chunk)};
#pragma unroll
    for (i32 first = 0; first < keys; first += batch * rows_at_once) {
      const Stored* from[batch];
#pragma unroll
      for (i32 i = 0; i < batch; ++i) {
        const u32 offset = from_lane(offsets[first / warp_size], first % warp_size + i * rows_at_once + my_row);
        from[i] = reinterpret_cast<const Stored*>(origin + offset);
      }
#pragma unroll
      for (i32 i = 0; i < batch; ++i) {
        for_each_chunk(
            places[i % 2] + (first + i / 2 * 8) * slab_row_bytes, chunk,
            [&](Stored* place, u32 column, bool is_inside) { copy_chunk(place, from[i] + column, is_inside); });
      }
    }
  }

  /// Rows that do not exist become zeros.
  MASKL_INLINE void gather_any(const Strided& tensor, char* to) const {
    const u32 lane = pinned_lane(), chunk = lane % slab_chunks, my_row = lane / slab_chunks;
#pragma unroll 1
    for (i32 first = 0; first < keys; first += warp_size) {
      const Stored* mine = rows().template address<Stored>(tensor, find(first + lane), item_.kv_head);
#pragma unroll 2
      for (u32 row = 0; row < warp_size; row += rows_at_once) {
        const Stored* from = from_lane(mine, row + my_row);
        for_each_chunk(to + swizzled<keys>(first + row + my_row, chunk), chunk,
                       [&](Stored* place, u32 column, bool is_inside) {
                         copy_chunk(place, from + chunk * chunk_columns + column, from != nullptr && is_inside);
                       });
      }
    }
  }

  const ForwardArguments& args_;
  const Item& item_;
  const i32 first_key_;
  const bool is_blank_;
};

}  // namespace maskl::device
