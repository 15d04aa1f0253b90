// A selection's list, cleaned of repeats and of entries that name no key, in time linear in its length.
#pragma once

#include "abi/gather.h"
#include "language/reads.cuh"

namespace maskl::device {

/// The runs that a warp has met, in a hash table with linear probing.
class SeenRuns {
  static constexpr u32 vacant = ~0U;

 public:
  /// A list of one round needs no table.
  MASKL_INLINE SeenRuns(u32* table, i32 entries, bool is_one_round)
      : table_(table), entries_(entries), is_one_round_(is_one_round) {
    if (is_one_round) return;
    for (i32 i = 4 * lane_index(); i < entries; i += 4 * warp_size) {
      *reinterpret_cast<uint4*>(table + i) = {vacant, vacant, vacant, vacant};
    }
    __syncwarp();
  }

  /// Whether this is the first time for a lane's run. Of equal ones in a round, that is always the lowest lane's.
  MASKL_INLINE bool add(bool exists, u32 first_key) {
    const bool is_added = exists && (is_one_round_ || insert(first_key));
    if (!is_one_round_ && __all_sync(all_lanes, is_added == exists)) return exists;
    const u32 alike = __match_any_sync(all_lanes, exists ? first_key : vacant);
    return (alike & __ballot_sync(all_lanes, is_added)) != 0 && (alike & low_bits(lane_index())) == 0;
  }

 private:
  MASKL_INLINE bool insert(u32 first_key) {
    constexpr u32 golden_ratio = 0x9E3779B9U;
    for (u32 i = __umulhi(first_key * golden_ratio, entries_);; i = (i + 1) & (entries_ - 1)) {
      const u32 found = atomicCAS(table_ + i, vacant, first_key);
      if (found == vacant || found == first_key) return found == vacant;
    }
  }

  u32* table_;
  u32 entries_;
  bool is_one_round_;
};

/// A warp writes the runs that the list's entries name, in their order.
template <class Lists>
MASKL_INLINE void list_entries(const ListPlan& plan, const typename Lists::Data& data, i32 id, u32* table,
                               KeyList& list) {
  constexpr i32 rounds_at_once = 8;
  constexpr i32 gap = -position_limit;
  const Extent& keys = list.sequence.kv;
  const Context c = context_of(plan.batch, list.b, list.first_head, list.sequence);
  const auto entries = Lists::list(data, c, list.sequence.q.offset + list.first_query);
  const i64 shift = Lists::shift(data, c);
  const i64 size = Lists::size(data, c);
  const i32 width = abs(clamped(size, -keys.len, keys.len));
  list.run_keys = Lists::run_keys != 0 ? Lists::run_keys : max(width != 0 ? width : keys.len, 1);

  i32* runs = plan.runs + static_cast<i64>(id) * plan.room;
  const i32 count = static_cast<i32>(entries.len);
  SeenRuns seen(table, plan.table_entries, count <= warp_size);
#pragma unroll 1
  for (i32 base = 0; base < count; base += rounds_at_once * warp_size) {
    decltype(entries[0]) loaded[rounds_at_once];
#pragma unroll
    for (i32 round = 0; round < rounds_at_once; ++round) {
      loaded[round] = entries[min(base + round * warp_size + lane_index(), count - 1)];
    }
#pragma unroll
    for (i32 round = 0; round < rounds_at_once; ++round) {
      if (base + round * warp_size >= count) break;
      const i32 index = base + round * warp_size + lane_index();
      const KeyRun run = keys_named(loaded[round], shift, size, keys);
      const bool is_new = seen.add(index < count && run.first < run.end, run.first);
      const bool is_written = plan.keeps_places ? index < count : is_new;
      const u32 writers = __ballot_sync(all_lanes, is_written);
      const i32 first_key = run.first > 0 ? run.first : run.end - list.run_keys;
      if (is_written) runs[list.runs + __popc(writers & low_bits(lane_index()))] = is_new ? first_key : gap;
      list.runs += __popc(writers);
    }
  }
}

}  // namespace maskl::device
