// Between the slots of a plan of lists and the queries that they stand for.
#pragma once

#include "abi/gather.h"
#include "language/arithmetic.cuh"
#include "plan/tiling.cuh"

namespace maskl::device {

MASKL_INLINE i32 first_slot(const ListPlan& plan, i32 b) {
  const Tiling& tiling = plan.queries;
  return plan.spare_slots < 0 ? b * tiling.per_sequence
                              : start_of(plan.batch.q, b) / tiling.size + plan.spare_slots * b;
}

/// The hull_of() all lanes' runs, which lie at or after 0.
MASKL_INLINE KeyRun hull_over_warp(KeyRun run) {
  const i32 end = warp_max(run.first < run.end ? run.end : 0);
  return {-warp_max(run.first < run.end ? -run.first : -end), end};
}

/// By a whole warp, or else by each thread for itself.
template <bool by_warp>
MASKL_INLINE i32 sequence_of_slot(const ListPlan& plan, i32 slot) {
  if (plan.spare_slots < 0) return slot / plan.queries.per_sequence;
  const auto is_reached = [&](i32 b) { return first_slot(plan, b) <= slot; };
  if constexpr (by_warp) return last_reached(plan.batch.sequences, is_reached);
  i32 b = 0;
  for (i32 step = 1 << highest_bit(plan.batch.sequences); step > 0; step /= 2) {
    if (b + step < plan.batch.sequences && is_reached(b + step)) b += step;
  }
  return b;
}

/// Makes a list without keys. Lists begin where q + shift(context) is a multiple of their size.
template <bool by_warp, class Shift>
MASKL_INLINE KeyList open_list(const ListPlan& plan, i32 id, Shift shift) {
  const i32 slot = id % plan.queries.slots;
  const i32 b = sequence_of_slot<by_warp>(plan, slot);
  KeyList list{sequence_of(plan.batch, b), b, id / plan.queries.slots * plan.heads};
  const Extent& queries = list.sequence.q;
  const i64 size = plan.queries.size;
  const i64 phase = queries.offset + shift(context_of(plan.batch, b, list.first_head, list.sequence));
  const i64 first = (slot - first_slot(plan, b)) * size - floor_mod(phase, size);
  list.first_query = clamped(first, 0, queries.len);
  if (queries.len >= plan.min_queries && queries.len <= plan.max_queries) {
    list.queries = clamped(first + size, 0, queries.len) - list.first_query;
  }
  return list;
}

/// Lists begin with their sequence.
template <bool by_warp = true>
MASKL_INLINE KeyList open_list(const ListPlan& plan, i32 id) {
  return open_list<by_warp>(plan, id, [](const Context& c) { return -i64{c.sequence.q.offset}; });
}

}  // namespace maskl::device
