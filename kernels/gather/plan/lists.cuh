// Gives each slot its rows, and lists their keys.
#pragma once

#include "gather/plan/entries.cuh"
#include "gather/plan/slots.cuh"
#include "gather/plan/tiles.cuh"
#include "gather/tile_lists.cuh"

namespace maskl::device {

template <class Lists>
MASKL_INLINE KeyList open_shared_list(const ListPlan& plan, const typename Lists::Data& data, i32 id) {
  if constexpr (Lists::has_query_blocks) {
    return open_list(plan, id, [&](const Context& c) { return Lists::query_shift(data, c); });
  } else {
    return open_list(plan, id);
  }
}

/// Called by a whole warp. `tiles` is the plan of a selection's remainder.
template <class Lists>
MASKL_INLINE void close_list(const ListPlan& plan, const Plan& tiles, i32 id, KeyList& list) {
  if (Lists::has_others && list.queries > 0) cover_tiles(plan, tiles, list);
  if (lane_index() == 0) plan.lists[id] = list;
}

/// A warp for each list: a selection's of up to 32 entries, or for any other mask that of its kept `tiles`.
template <class Lists>
MASKL_INLINE void short_lists_kernel(const ListPlan& plan, const Plan& tiles, const typename Lists::Data& data) {
  let_next_kernel_start();
  const i32 id = static_cast<i32>(blockIdx.x) * listing_warps + warp_index();
  if (id >= plan.count) return;
  KeyList list = open_shared_list<Lists>(plan, data, id);
  if (list.queries > 0) {
    if constexpr (Lists::selects) {
      Entries<Lists>(plan, data, id, list).list_by_warp();
    } else {
      list_tiles(plan, tiles, id, list);
    }
  }
  close_list<Lists>(plan, tiles, id, list);
}

/// A block for each of a selection's lists.
template <class Lists>
MASKL_INLINE void long_lists_kernel(const ListPlan& plan, const Plan& tiles, const typename Lists::Data& data) {
  __shared__ SeenRun table[shared_table_entries];
  let_next_kernel_start();
  const i32 id = static_cast<i32>(blockIdx.x);
  KeyList list = open_shared_list<Lists>(plan, data, id);
  if (list.queries > 0) {
    Entries<Lists> entries(plan, data, id, list);
    // Two calls, since atomics on an address that may be either kind are slow.
    if (plan.tables == nullptr) {
      entries.list_by_block(table);
    } else {
      entries.list_by_block(plan.tables + static_cast<i64>(id) * plan.table_entries);
    }
  }
  if (warp_index() == 0) close_list<Lists>(plan, tiles, id, list);
}

}  // namespace maskl::device
