// Split-KV over lists: cuts their steps into parts that take equally long, whatever the lists' lengths.
#pragma once

#include "abi/gather.h"
#include "ptx/common.cuh"

namespace maskl::device {

struct ListTotals {
  i32 lists;
  i32 steps;
  i32 longest;
  i32 partials;
  SplitCounts split;
};

/// Lists are laid end to end, and cut at every multiple of `quota`.
struct Measure {
  i32 quota;
  i32 opening;  ///< Before each list's first step.
  i32 pitch;    ///< The room of every list, or 0 if each takes what it needs.

  /// Where lists are about equally long, cutting all alike, or none, saves partial results and idles few blocks.
  static MASKL_INLINE Measure of(const Deal& deal, const ListTotals& totals) {
    const i32 lists = max(totals.lists, 1);
    const i32 opening = deal.opening_steps;
    const i32 even = max(ceil_div(totals.steps + lists * opening, deal.parts), deal.least_steps + opening);
    const i32 lists_each = ceil_div(lists, deal.parts);
    const i32 pieces = max(min(deal.parts / lists, totals.longest / deal.least_steps), 1);
    const i32 piece = max(ceil_div(totals.longest, pieces), 1);
    const bool cuts_alike = lists_each * (piece + opening) <= even + even / 32 + opening;
    return cuts_alike ? Measure{lists_each * piece, 0, pieces * piece} : Measure{even, opening, 0};
  }
  MASKL_INLINE i32 room_for(i32 steps) const { return pitch != 0 ? pitch : steps + opening; }
};

/// Writes the cuts that fall in the room of one list, which begins at `start`.
MASKL_INLINE void cut_list(const Deal& deal, const Measure& measure, ListTotals& totals, i32 id, i32 rank, i32 start,
                           i32 steps) {
  const auto parts_below = [&](i32 place) { return min(ceil_div(place, measure.quota), deal.parts); };
  const i32 origin = start + measure.opening;
  const i32 first_inside = parts_below(origin + 1);
  const i32 end_inside = parts_below(origin + steps);
  i32 partial = 0;
  if (first_inside < end_inside) {
    const i32 partials = end_inside - first_inside + 1;
    partial = atomicAdd(&totals.partials, partials);
    deal.splits[atomicAdd(&totals.split.lists, 1)] = {id, partial, partials};
    atomicMax(&totals.split.most_partials, partials);
  }
  for (i32 part = parts_below(start), end = parts_below(start + measure.room_for(steps)); part < end; ++part) {
    if (part < first_inside) {
      deal.cuts[part] = {rank, id, 0, 0};
    } else if (part < end_inside) {
      deal.cuts[part] = {rank, id, part * measure.quota - origin, ++partial};
    } else {
      deal.cuts[part] = {rank + 1, -1, 0, 0};
    }
  }
}

/// One block. Each thread takes a list at a time.
MASKL_INLINE void deal_kernel(const ListPlan& plan, const Deal& deal) {
  static_assert(dealing_threads == full_block_threads);
  __shared__ ListTotals totals;
  const i32 thread = static_cast<i32>(threadIdx.x);
  const auto steps_of = [&](i32 id) {
    if (id >= plan.count) return 0;
    const KeyList list = plan.lists[id];
    return list.queries > 0 ? steps_in(list, deal.step_keys) : 0;
  };
  if (thread == 0) totals = {};
  wait_for_previous_kernel();
  i32 lists = 0, all_steps = 0, longest = 0;
  for (i32 id = thread; id < plan.count; id += dealing_threads) {
    const i32 steps = steps_of(id);
    lists += min(steps, 1);
    all_steps += steps;
    longest = max(longest, steps);
  }
  lists = warp_sum(lists);
  all_steps = warp_sum(all_steps);
  longest = warp_max(longest);
  __syncthreads();
  if (lane_index() == 0) {
    atomicAdd(&totals.lists, lists);
    atomicAdd(&totals.steps, all_steps);
    atomicMax(&totals.longest, longest);
  }
  __syncthreads();
  const Measure measure = Measure::of(deal, totals);
  for (i32 part = thread; part <= deal.parts; part += dealing_threads) deal.cuts[part] = {totals.lists, -1, 0, 0};

  i32 ranks = 0, starts = 0;
  for (i32 id = thread; id - thread < plan.count; id += dealing_threads) {
    const i32 steps = steps_of(id);
    const i32 rank = sum_before_thread(min(steps, 1), ranks);
    const i32 start = sum_before_thread(steps > 0 ? measure.room_for(steps) : 0, starts);
    if (steps > 0) {
      deal.used_lists[rank] = id;
      cut_list(deal, measure, totals, id, rank, start, steps);
    }
    __syncwarp();
  }
  __syncthreads();
  if (thread == 0) *deal.counts = totals.split;
}

}  // namespace maskl::device
