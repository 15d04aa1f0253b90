// From a plan of tiles to a list: all of the kept tiles, or two runs that hold them.
#pragma once

#include "abi/gather.h"
#include "plan/kept_tiles.cuh"
#include "plan/tiling.cuh"

namespace maskl::device {

/// A whole warp calls visit(first tile, kept, full), each lane for another span: the tiles that some row of the list
/// keeps, and those that all keep whole.
template <class Visit>
MASKL_INLINE void for_each_span(const Plan& tiles, const KeyList& list, i32 heads, Visit visit) {
  const Grid& grid = tiles.grid;
  const i32 count = ceil_div(list.sequence.kv.len, list_tile_keys);
  const i32 origin = first_slot(grid.batch.q, grid.rows, grid.sequences == 1 ? 0 : list.b);
  const i32 first_row = origin + list.first_query / grid.rows.size;
  const i32 last_row = origin + (list.first_query + list.queries - 1) / grid.rows.size;
  const i32 first_head = grid.heads == 1 ? 0 : list.first_head;
  const i32 end_head = grid.heads == 1 ? 1 : first_head + heads;
  for (i32 base = 0; base * span_tiles < count; base += warp_size) {
    const i32 span = base + lane_index();
    const u32 inside = low_bits(count - span * span_tiles);
    u32 kept = 0, full = all_lanes;
    for (i32 h = first_head; inside != 0 && h < end_head; ++h) {
      for (i32 row = first_row; row <= last_row; ++row) {
        const TileWord word = words_of(tiles, h * grid.rows.slots + row)[span];
        kept |= word.kept & inside;
        full &= word.kept & ~word.dropped;
      }
    }
    visit(span * span_tiles, kept, full);
  }
}

MASKL_INLINE void list_tiles(const ListPlan& plan, const Plan& tiles, i32 id, KeyList& list) {
  i32* runs = plan.runs + static_cast<i64>(id) * plan.room;
  list.run_keys = list_tile_keys;
  for_each_span(tiles, list, plan.heads, [&](i32 first_tile, u32 kept, u32 full) {
    const i32 through_mine = warp_prefix_sum(__popc(kept));
    for (i32 index = list.runs + through_mine - __popc(kept); kept != 0; kept &= kept - 1) {
      const i32 bit = __ffs(static_cast<i32>(kept)) - 1;
      runs[index++] = (first_tile + bit) * list_tile_keys + static_cast<i32>(full >> bit & 1);
    }
    list.runs += __shfl_sync(all_lanes, through_mine, warp_size - 1);
  });
}

/// The two runs leave out the longest gap, which is the one between sinks and a window.
MASKL_INLINE void cover_tiles(const ListPlan& plan, const Plan& tiles, KeyList& list) {
  KeyRun all{}, gap{};
  for_each_span(tiles, list, plan.heads, [&](i32 my_first_tile, u32 mine, u32) {
    for (u32 spans = __ballot_sync(all_lanes, mine != 0); spans != 0; spans &= spans - 1) {
      const i32 owner = __ffs(static_cast<i32>(spans)) - 1;
      const i32 first_tile = __shfl_sync(all_lanes, my_first_tile, owner);
      for (u32 kept = __shfl_sync(all_lanes, mine, owner); kept != 0; kept &= kept - 1) {
        const i32 key = (first_tile + __ffs(static_cast<i32>(kept)) - 1) * list_tile_keys;
        if (all.end == 0) all = gap = {key, key};
        if (key - all.end > gap.end - gap.first) gap = {all.end, key};
        all.end = key + list_tile_keys;
      }
    }
  });
  list.others[0] = {all.first, gap.first};
  list.others[1] = {gap.end, all.end};
}

}  // namespace maskl::device
