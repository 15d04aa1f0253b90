// What a plan of tiles says of a sequence that is decoded, for all its heads together.
#pragma once

#include "abi/decode.h"
#include "plan/kept_tiles.cuh"
#include "plan/tiling.cuh"

namespace maskl::device {

MASKL_INLINE SpanTiles tiles_in_span(const Plan& plan, i32 b, i32 span) {
  const Grid& grid = plan.grid;
  const Sequence sequence = sequence_of(grid.batch, b);
  if (sequence.q.len == 0 || sequence.q.len > plan.max_queries) return {};
  const i32 slot = first_slot(grid.batch.q, grid.rows, grid.sequences == 1 ? 0 : b);
  // Starts that make no sense can leave this sequence's slot to another, or to none.
  if (plan.rows[slot].first_query != 0) return {};
  SpanTiles tiles{0, all_lanes};
  for (i32 h = 0; h < grid.heads; ++h) {
    const TileWord word = words_of(plan, h * grid.rows.slots + slot)[span];
    tiles = {tiles.kept | word.kept, tiles.full & word.kept & ~word.dropped};
  }
  return tiles;
}

/// Across a block of full_block_threads.
MASKL_INLINE i32 block_sum(i32 mine) {
  i32 total = 0;
  sum_before_warp(warp_sum(mine), total);
  return total;
}

}  // namespace maskl::device
