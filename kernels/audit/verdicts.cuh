// Reads the plan of a mask that keeps the pairs with a bad read, and notes which sequences have one.
#pragma once

#include "audit/tasks.cuh"
#include "plan/tiling.cuh"

namespace maskl::device {

/// A warp for each planned sequence.
MASKL_INLINE void verdicts_kernel(const VerdictArguments& args) {
  const Plan& plan = args.bad_pairs;
  const Grid& grid = plan.grid;
  const i32 b = share_of_grid().index;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (b >= grid.sequences) return;

  const i32 first = first_slot(grid.batch.q, grid.rows, b);
  const i32 slots = ceil_div(sequence_of(grid.batch, b).q.len, grid.rows.size);
  bool is_bad = false;
#pragma unroll 1
  for (i32 i = lane_index(); i < slots * grid.heads; i += warp_size) {
    const i32 id = i / slots * grid.rows.slots + first + i % slots;
    const TileRow& row = plan.rows[id];
    if (row.first_query < 0) continue;
    const TileWord* words = plan.words + static_cast<i64>(id) * grid.key_spans.per_sequence;
#pragma unroll 1
    for (i32 span = row.first_tile / span_tiles; span * span_tiles < row.end_tile; ++span)
      is_bad |= words[span].kept != 0;
  }
  const Verdict verdict = uniform(is_bad) ? args.if_bad : 0;
  const i32 sharers = grid.batch.sequences / grid.sequences;
#pragma unroll 1
  for (i32 i = lane_index(); i < sharers; i += warp_size) args.verdicts[b + i] = verdict;
}

}  // namespace maskl::device
