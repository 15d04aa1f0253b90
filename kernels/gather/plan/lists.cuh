// Gives each slot its rows, and lists their keys.
#pragma once

#include "gather/plan/entries.cuh"
#include "gather/plan/slots.cuh"
#include "gather/plan/tiles.cuh"
#include "gather/tile_lists.cuh"
#include "ptx/shared_memory.cuh"

namespace maskl::device {

template <class Lists, bool by_warp = true>
MASKL_INLINE KeyList open_shared_list(const ListPlan& plan, const typename Lists::Data& data, i32 id) {
  if constexpr (Lists::has_query_blocks) {
    return open_list<by_warp>(plan, id, [&](const Context& c) { return Lists::query_shift(data, c); });
  } else {
    return open_list<by_warp>(plan, id);
  }
}

/// `tiles` is the plan of a selection's remainder, and `chosen` holds the keys that a table chooses.
template <class Lists, bool by_warp = true>
MASKL_INLINE void close_list(const ListPlan& plan, const Plan& tiles, i32 id, KeyList& list, KeyRun chosen = {}) {
  if (Lists::has_others && list.queries > 0) cover_tiles<by_warp>(plan, tiles, list);
  if (Lists::is_table && list.runs > plan.room) {
    list.runs = spilled;
    list.others[0] = hull_of(hull_of(list.others[0], list.others[1]), chosen);
    list.others[1] = {};
  }
  if (!by_warp || lane_index() == 0) plan.lists[id] = list;
}

/// A thread for each of a selection's lists.
template <class Lists>
MASKL_INLINE void tiny_lists_kernel(const ListPlan& plan, const Plan& tiles, const typename Lists::Data& data) {
  let_next_kernel_start();
  const i32 id = static_cast<i32>(blockIdx.x * listing_threads + threadIdx.x);
  if (id >= plan.count) return;
  KeyList list = open_shared_list<Lists, false>(plan, data, id);
  KeyRun chosen{};
  if (list.queries > 0) {
    Entries<Lists> entries(plan, data, id, list);
    entries.list_by_thread();
    chosen = entries.chosen();
  }
  close_list<Lists, false>(plan, tiles, id, list, chosen);
}

/// A warp for each list: a table's, one of up to 32 entries, or for any other mask that of its kept `tiles`.
template <class Lists>
MASKL_INLINE void short_lists_kernel(const ListPlan& plan, const Plan& tiles, const typename Lists::Data& data) {
  let_next_kernel_start();
  const i32 id = static_cast<i32>(blockIdx.x) * listing_warps + warp_index();
  if (id >= plan.count) return;
  KeyList list = open_shared_list<Lists>(plan, data, id);
  KeyRun chosen{};
  if (list.queries > 0) {
    if constexpr (Lists::is_table) {
      Entries<Lists> entries(plan, data, id, list);
      entries.list_table_by_warp();
      chosen = entries.chosen();
    } else if constexpr (Lists::selects) {
      Entries<Lists>(plan, data, id, list).list_by_warp();
    } else {
      list_tiles(plan, tiles, id, list);
    }
  }
  close_list<Lists>(plan, tiles, id, list, chosen);
}

/// A block for each of a selection's lists, with as many threads and as much shared memory as its length needs.
template <class Lists>
MASKL_INLINE void long_lists_kernel(const ListPlan& plan, const Plan& tiles, const typename Lists::Data& data) {
  SeenRun* const table = &dynamic_shared<SeenRun, sizeof(SeenRun)>();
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
