// A score's table of pairs as a stage of the pipeline, like K: how its tile is loaded, and how consumers read it.
#pragma once

#include "abi/forward.h"
#include "hopper/forward/storage.cuh"
#include "hopper/tiles.cuh"

namespace maskl::device {

/// Called by a whole warp, in which a lane copies each head's rows.
template <class Config, class Score>
MASKL_INLINE void load_table_tile(const ForwardArguments& args, const typename Score::Data& data,
                                  Storage<Config>& shared, const Tile& tile, u32 number) {
  using Shared = Storage<Config>;
  const Item& item = shared.stream.item(tile.item);
  const i32 heads = args.work.heads_per_item, queries = args.plan.grid.rows.size;
  const bool copies = lane_index() < heads;
  const Context c =
      context_of(args.plan.grid.batch, item.b, item.first_head + (copies ? lane_index() : 0), item.sequence);
  const Corner at = Score::tile_corner(data, c, Score::head(data, c), c.sequence.q.offset + item.first_row,
                                       c.sequence.kv.offset + (tile.is(Tile::blank) ? 0 : tile.first_column));
  const auto slab_at = [&](i32 slab) { return Corner{at.column + slab * slab_columns, at.row, at.head, 0}; };
  if (copies && args.streams_table) {
#pragma unroll
    for (i32 slab = 0; slab < Shared::table_slabs; ++slab) prefetch_box(args.table_map, slab_at(slab));
  }
  __syncwarp();

  Barrier& filled = shared.table_loaded.acquire(number);
  fence_for_async_units();  // Consumers read the last tile by ordinary loads.
  if (elected()) filled.arrive_expecting(heads * queries * Shared::table_slabs * slab_row_bytes);
  __syncwarp();
  if (copies) {
    const u32 to = shared_address(shared.table_of(number)) + lane_index() * queries * slab_row_bytes;
#pragma unroll
    for (i32 slab = 0; slab < Shared::table_slabs; ++slab) {
      load_box(to + slab * Shared::rows * slab_row_bytes, args.table_map, slab_at(slab), filled,
               args.streams_table ? Eviction::first : Eviction::normal);
    }
  }
  __syncwarp();
}

/// A warp's 16 rows of that tile.
template <class Entry, i32 rows>
struct TableStrip {
  const char* first_row;

  MASKL_INLINE void load(i32 first_accumulator, float (&to)[8]) const {
    const i32 first_column = 2 * first_accumulator;
    float2 pairs[4];
    if constexpr (HalfFloat<Entry>) {
      u32 packed[4];
      load_matrices(shared_address(first_row) +
                        swizzled<rows>(lane_index() % warp_rows, first_column / 8 + lane_index() / warp_rows),
                    packed);
#pragma unroll
      for (i32 i = 0; i < 4; ++i) pairs[i] = unpack<Entry>(packed[i]);
    } else {
      static_assert(is_same<Entry, float>);
#pragma unroll
      for (i32 i = 0; i < 4; ++i) {
        const u32 column = first_column + column_of_bit(i / 2 * 2);
        pairs[i] = *reinterpret_cast<const float2*>(first_row + swizzled<rows>(row_in_warp(i % 2), column / 4) +
                                                    column % 4 * sizeof(float));
      }
    }
#pragma unroll
    for (i32 i = 0; i < 4; ++i) to[2 * i] = pairs[i].x, to[2 * i + 1] = pairs[i].y;
  }
};

}  // namespace maskl::device
