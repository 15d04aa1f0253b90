// The last step of planning: decides from the rows' real lengths which of them several blocks share, and cuts those
// into parts. It moves them from the plan's schedule to its Splits.
#pragma once

#include "abi/forward.h"
#include "plan/kept_tiles.cuh"

namespace maskl::device {

/// The time to run all rows if none of their parts has more than `limit` tiles. Called by a whole warp.
MASKL_INLINE float cost_of_limit(const Plan& plan, const i32* weights, const SplitCosts& costs, i32 limit) {
  i32 items = 0, parts = 0, longest = 0;
  float tiles = 0;
  for (i32 slot = lane_index(); slot < plan.grid.rows.slots; slot += warp_size) {
    const i32 weight = weights[slot];
    if (weight < 0) continue;
    const i32 pieces = max(ceil_div(weight, limit), 1);
    items += pieces;
    parts += pieces > 1 ? pieces : 0;
    longest = max(longest, ceil_div(weight, pieces));
    tiles += weight;
  }
  items = warp_sum(items), parts = warp_sum(parts), tiles = warp_sum(tiles), longest = warp_max(longest);
  if (parts > plan.splits.capacity) return infinity();
  const float average = (tiles + parts * costs.part) / max(items, 1) + costs.item;
  const float waves = static_cast<float>(items) * costs.copies / costs.blocks;
  const float heaviest = longest + costs.item + (parts > 0 ? costs.part : 0);
  // Items of unequal lengths run longest first, and so end together.
  const float busy = (heaviest > 1.25F * average ? waves : ceilf(waves)) * average;
  return fmaxf(busy, heaviest) + (parts > 0 ? costs.combining : 0);
}

/// Each warp tries one limit, from a sixth of a block's fair share up, and the first warp none.
MASKL_INLINE i32 best_limit(const Plan& plan, const i32* weights, const SplitCosts& costs) {
  __shared__ float tried_costs[warp_size];
  __shared__ i32 tried_limits[warp_size];
  float tiles = 0;
  for (i32 slot = lane_index(); slot < plan.grid.rows.slots; slot += warp_size) tiles += max(weights[slot], 0);
  const float fair_share = warp_sum(tiles) * costs.copies / costs.blocks;
  const i32 warp = warp_index();
  const float wanted = warp == 0 ? infinity() : ceilf(fair_share * fast_exp2((11 - warp) / 8.0F));
  const i32 limit = static_cast<i32>(fminf(fmaxf(wanted, 1), position_limit));
  const float cost = cost_of_limit(plan, weights, costs, limit);
  if (lane_index() == 0) tried_costs[warp] = cost, tried_limits[warp] = limit;
  __syncthreads();
  i32 best = 0;
  for (i32 other = 1; other < warp_size; ++other) best = tried_costs[other] < tried_costs[best] ? other : best;
  return tried_limits[best];
}

/// The index of a row's tile that has `rank` of those before it which its weight counts, or its end.
MASKL_INLINE i32 tile_of_rank(const Plan& plan, const TileRow& row, i32 rank) {
  const TileWord* words = words_of(plan, row.id);
  i32 found = row.end_tile;
#pragma unroll 4
  for (i32 span = row.first_tile / span_tiles; span * span_tiles < row.end_tile; ++span) {
    const u32 counted = words[span].kept | words[span].tried;
    if (rank >= 0 && rank < __popc(counted)) {
      u32 rest = counted;
      for (i32 i = 0; i < rank; ++i) rest &= rest - 1;
      found = span * span_tiles + __ffs(static_cast<i32>(rest)) - 1;
    }
    rank -= __popc(counted);
  }
  return found;
}

/// A block for each of the plan's heads.
MASKL_INLINE void cut_rows_kernel(const Plan& plan, const SplitCosts& costs) {
  static_assert(splitting_threads == full_block_threads);
  const i32 slots = plan.grid.rows.slots;
  const i32 thread = static_cast<i32>(threadIdx.x);
  TileRow* schedule = plan.schedule + blockIdx.x * slots;
  TileRow* parts = plan.splits.parts + blockIdx.x * plan.splits.capacity;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const i32 limit = best_limit(plan, plan.weights + blockIdx.x * slots, costs);

  struct Owner {
    i32 id;
    short part, parts;
  };
  __shared__ Owner owners[splitting_threads];
  i32 used = 0;
  for (i32 base = 0; base < slots; base += splitting_threads) {
    TileRow* row = schedule + min(base + thread, slots - 1);
    const i32 weight = base + thread < slots ? plan.weights[row->id] : 0;
    const i32 count = weight > limit ? ceil_div(weight, limit) : 0;
    const i32 through_mine = warp_prefix_sum(count);
    const i32 first = sum_before_warp(__shfl_sync(all_lanes, through_mine, warp_size - 1), used) + through_mine - count;
    for (i32 part = 0; part < count; ++part)
      owners[first + part] = {row->id, static_cast<short>(part), static_cast<short>(count)};
    if (count > 0) row->first_query = -1;
  }
  __syncthreads();

  if (thread == 0 && blockIdx.x == 0) *plan.splits.used = plan.grid.heads == 1 ? used : plan.splits.capacity;
  if (thread >= plan.splits.capacity) return;
  TileRow part{.first_query = -1};
  if (thread < used) {
    const Owner owner = owners[thread];
    const TileRow row = plan.rows[owner.id];
    const i64 weight = plan.weights[owner.id];
    part = row;
    part.first_tile = tile_of_rank(plan, row, static_cast<i32>(weight * owner.part / owner.parts));
    part.end_tile = tile_of_rank(plan, row, static_cast<i32>(weight * (owner.part + 1) / owner.parts));
    part.part = owner.part;
    part.parts = owner.parts;
  }
  parts[thread] = part;
}

}  // namespace maskl::device
