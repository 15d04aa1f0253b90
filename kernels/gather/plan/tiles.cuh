// From a plan of tiles to a list: all of the kept tiles, or two runs that hold them.
#pragma once

#include "abi/gather.h"
#include "plan/kept_tiles.cuh"
#include "plan/tiling.cuh"

namespace maskl::device {

/// The rows of a plan of tiles that hold a list's rows.
class ListTiles {
 public:
  MASKL_INLINE ListTiles(const Plan& tiles, const KeyList& list, i32 heads)
      : tiles_(tiles), count_(ceil_div(list.sequence.kv.len, list_tile_keys)) {
    const Grid& grid = tiles.grid;
    const i32 origin = first_slot(grid.batch.q, grid.rows, grid.sequences == 1 ? 0 : list.b);
    first_row_ = origin + list.first_query / grid.rows.size;
    last_row_ = origin + (list.first_query + list.queries - 1) / grid.rows.size;
    first_head_ = grid.heads == 1 ? 0 : list.first_head;
    end_head_ = grid.heads == 1 ? 1 : first_head_ + heads;
  }

  MASKL_INLINE i32 spans() const { return ceil_div(count_, span_tiles); }

  /// Calls visit(first tile, kept, full): the span's tiles that some row keeps, and those that all keep whole.
  template <class Visit>
  MASKL_INLINE void visit_span(i32 span, Visit visit) const {
    const u32 inside = low_bits(count_ - span * span_tiles);
    u32 kept = 0, full = all_lanes;
#pragma unroll 1
    for (i32 h = first_head_; inside != 0 && h < end_head_; ++h) {
#pragma unroll 1
      for (i32 row = first_row_; row <= last_row_; ++row) {
        const TileWord word = words_of(tiles_, h * tiles_.grid.rows.slots + row)[span];
        kept |= word.kept & inside;
        full &= word.kept & ~word.dropped;
      }
    }
    visit(span * span_tiles, kept, full);
  }

 private:
  const Plan& tiles_;
  i32 count_, first_row_, last_row_, first_head_, end_head_;
};

/// A whole warp visits the spans, each lane another.
template <class Visit>
MASKL_INLINE void for_each_span(const Plan& tiles, const KeyList& list, i32 heads, Visit visit) {
  const ListTiles rows(tiles, list, heads);
  for (i32 base = 0; base < rows.spans(); base += warp_size) rows.visit_span(base + lane_index(), visit);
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
template <bool by_warp>
MASKL_INLINE void cover_tiles(const ListPlan& plan, const Plan& tiles, KeyList& list) {
  KeyRun all{}, gap{};
  const auto cover = [&](i32 first_tile, u32 kept, u32 /*full*/ = 0) {
    while (kept != 0) {
      // Adding the lowest bit carries through its neighbours.
      const u32 later = kept & (kept + (kept & -kept));
      const i32 key = (first_tile + __ffs(static_cast<i32>(kept)) - 1) * list_tile_keys;
      if (all.end == 0) all = gap = {key, key};
      if (key - all.end > gap.end - gap.first) gap = {all.end, key};
      all.end = key + __popc(kept ^ later) * list_tile_keys;
      kept = later;
    }
  };
  if constexpr (by_warp) {
    for_each_span(tiles, list, plan.heads, [&](i32 first_tile, u32 mine, u32) {
      for (u32 spans = __ballot_sync(all_lanes, mine != 0); spans != 0; spans &= spans - 1) {
        const i32 owner = __ffs(static_cast<i32>(spans)) - 1;
        cover(__shfl_sync(all_lanes, first_tile, owner), __shfl_sync(all_lanes, mine, owner));
      }
    });
  } else {
    const ListTiles rows(tiles, list, plan.heads);
    for (i32 span = 0; span < rows.spans(); ++span) rows.visit_span(span, cover);
  }
  list.others[0] = {all.first, gap.first};
  list.others[1] = {gap.end, all.end};
}

}  // namespace maskl::device
