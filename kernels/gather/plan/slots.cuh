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

/// A whole warp makes a list without keys. Lists begin where q + shift(context) is a multiple of their size.
template <class Shift>
MASKL_INLINE KeyList open_list(const ListPlan& plan, i32 id, Shift shift) {
  const i32 slot = id % plan.queries.slots;
  const i32 b = plan.spare_slots < 0
                    ? slot / plan.queries.per_sequence
                    : last_reached(plan.batch.sequences, [&](i32 other) { return first_slot(plan, other) <= slot; });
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
MASKL_INLINE KeyList open_list(const ListPlan& plan, i32 id) {
  return open_list(plan, id, [](const Context& c) { return -i64{c.sequence.q.offset}; });
}

}  // namespace maskl::device
