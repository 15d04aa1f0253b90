// The one walk over the tiles that a row of a plan keeps. It goes from the last column to the first: the largest
// scores tend to lie near the diagonal, and finding them early saves the forward pass rescaling.
#pragma once

#include "ptx/common.cuh"

namespace maskl::device {

MASKL_INLINE TileWord* words_of(const Plan& plan, i32 row_id) {
  return plan.words + static_cast<i64>(row_id) * plan.grid.key_spans.per_sequence;
}

struct KeptTile {
  i32 index;  ///< Along its row.
  u32 slot;   ///< Of its bits, if it is partial.
  bool is_partial;
};

struct KeptSpan {
  TileWord word;
  i32 first_tile;

  MASKL_INLINE KeptTile tile(i32 bit) const {
    return {first_tile + bit, word.first_slot + __popc(word.tried & low_bits(bit)), (word.dropped >> bit & 1) != 0};
  }
};

/// Called by a whole warp: the last span that keeps a tile in [first_tile, end_tile), with those tiles alone. It looks
/// at 32 spans, and if they keep nothing gives the first of them. Either way the walk goes on below its first tile.
MASKL_INLINE KeptSpan last_kept_span(const Plan& plan, i32 row_id, i32 first_tile, i32 end_tile) {
  const i32 last_span = (end_tile - 1) >> 5;
  static_assert(span_tiles == 1 << 5);
  const i32 my_first = (last_span - lane_index()) * span_tiles;
  const u32 wanted = low_bits(end_tile - my_first) & ~low_bits(first_tile - my_first);
  const TileWord mine = wanted != 0 ? words_of(plan, row_id)[last_span - lane_index()] : TileWord{};
  const u32 live = __ballot_sync(all_lanes, (mine.kept & wanted) != 0);
  const i32 owner = __ffs(static_cast<i32>(live | 1U << (warp_size - 1))) - 1;
  const auto owners = [&](u32 bits) { return __shfl_sync(all_lanes, bits, owner); };
  return {{owners(mine.kept & wanted), owners(mine.dropped), owners(mine.tried), owners(mine.first_slot)},
          (last_span - owner) * span_tiles};
}

/// Called by a whole warp, whose lanes all visit each tile.
template <class Visit>
MASKL_INLINE void for_each_kept_tile(const Plan& plan, const TileRow& row, Visit visit) {
  const i32 first_tile = row.first_tile;
  for (i32 end_tile = row.end_tile; end_tile > first_tile;) {
    const KeptSpan span = last_kept_span(plan, row.id, first_tile, end_tile);
    for (u32 kept = span.word.kept; kept != 0; kept &= low_bits(highest_bit(kept))) visit(span.tile(highest_bit(kept)));
    end_tile = span.first_tile;
  }
}

}  // namespace maskl::device
