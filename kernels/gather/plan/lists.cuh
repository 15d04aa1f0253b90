// Gives each slot its rows, and lists their keys.
#pragma once

#include "gather/plan/entries.cuh"
#include "gather/plan/slots.cuh"
#include "gather/plan/tiles.cuh"
#include "gather/tile_lists.cuh"
#include "ptx/shared_memory.cuh"

namespace maskl::device {

template <class Lists>
MASKL_INLINE KeyList open_shared_list(const ListPlan& plan, const typename Lists::Data& data, i32 id) {
  if constexpr (Lists::has_query_blocks) {
    return open_list(plan, id, [&](const Context& c) { return Lists::query_shift(data, c); });
  } else {
    return open_list(plan, id);
  }
}

/// One block of one warp for each list. `tiles` is the plan of a selection's remainder, or of any other mask.
template <class Lists>
MASKL_INLINE void lists_kernel(const ListPlan& plan, const Plan& tiles, const typename Lists::Data& data) {
  let_next_kernel_start();
  const i32 id = static_cast<i32>(blockIdx.x);
  KeyList list = open_shared_list<Lists>(plan, data, id);
  if (list.queries > 0) {
    if constexpr (Lists::selects) {
      auto& table = dynamic_shared<u32[shared_table_entries], sizeof(u32) * shared_table_entries>();
      list_entries<Lists>(plan, data, id,
                          plan.tables != nullptr ? plan.tables + static_cast<i64>(id) * plan.table_entries : table,
                          list);
      if constexpr (Lists::has_others) cover_tiles(plan, tiles, list);
    } else {
      list_tiles(plan, tiles, id, list);
    }
  }
  if (lane_index() == 0) plan.lists[id] = list;
}

}  // namespace maskl::device
