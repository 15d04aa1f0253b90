// What the key-major forward kernels share. Each run of keys gathers the rows that list it into dense tiles, and leaves
// partial results. A second kernel takes the rows in order, attends to the remainder, and adds those to it.
#pragma once

#include "abi/key_major.h"
#include "gather/plan/slots.cuh"
#include "gather/rows.cuh"

namespace maskl::device {

/// Whether the second kernel has keys of its own.
template <class Lists>
constexpr bool has_remainder = Lists::has_others || Lists::is_table;

/// The partial result of the first run of one of a group's rows.
MASKL_INLINE i64 first_partial_of(const ListPlan& plan, const KeyList& group, i32 first_list, ListRow row) {
  return (i64{first_list} + row.query) * plan.room * plan.heads + (row.head - group.first_head);
}

/// A thread's two rows, for GatheredRows. Each may be another query, so each thread applies the mask to its own pairs.
template <class Lists, bool is_listed>
struct ScatteredRows {
  const typename Lists::Data& mask;
  const Batch& batch;
  const KeyList& list;
  i32 existing;  ///< Of the warp's rows, or more.
  ListRow rows[2];
  i64 partials[2];  ///< In the remainder, those of the rows' first runs.
  i32 runs[2];      ///< In the remainder, as their lists have them.

  /// Row `row` of an item, which has that pair of the Inversion.
  MASKL_INLINE void set_listed(i32 which, const ListPlan& plan, i32 first_list, u32 row, u32 pair) {
    const i32 head = static_cast<i32>(row % plan.heads);
    rows[which] = {list.first_head + head, min(static_cast<i32>(pair / plan.room), list.sequence.q.len - 1)};
    partials[which] =
        i64{clamped(i64{first_list} * plan.room + pair, 0, plan.count * plan.room - 1)} * plan.heads + head;
  }
  /// Row `row` of a group of queries.
  MASKL_INLINE void set_in_order(i32 which, const ListPlan& plan, i32 first_list, u32 row) {
    rows[which] = ListRow::at(plan, list, row);
    partials[which] = first_partial_of(plan, list, first_list, rows[which]);
  }

  MASKL_INLINE i64 partial(i32 which) const { return partials[which]; }
  MASKL_INLINE bool is_partial() const { return is_listed; }

  MASKL_INLINE bool keeps(i32 which, i32 kv) const {
    const Context c = context_for(which);
    const i32 q = position_of(which);
    if constexpr (is_listed) return Lists::keeps_listed(mask, c, q, kv);
    if constexpr (Lists::is_table) {
      if (runs[which] == spilled && Lists::keeps_chosen(mask, c, q, kv)) return true;
    }
    return Lists::keeps_other(mask, c, q, kv);
  }

  /// False may only mean that there is no proof.
  MASKL_INLINE bool keeps_all(i32 which, Interval keys) const {
    const Interval query{position_of(which), position_of(which)};
    return is_listed ? Lists::keeps_all_listed(mask, context_for(which), query, keys)
                     : Lists::keeps_all_others(mask, context_for(which), query, keys);
  }

  template <i32 chunks, class Notes>
  MASKL_INLINE PairBits kept_pairs(const Notes& notes, i32 chunk) const {
    static_assert(chunks == 1);
    const u32 keys = notes.keepers[0][chunk] >> column_of_bit(0);
    const u32 present = (keys & 3) | (keys >> 6 & 12);
    PairBits bits{};
#pragma unroll
    for (i32 i = 0; i < chunk_keys / 2; ++i) {
      const i32 which = row_of_accumulator(i), bit = bit_of_accumulator(i);
      if (keeps(which, notes.positions[chunk * chunk_keys + column_of_bit(bit)])) bits.rows[which] |= 1U << bit;
    }
    return bits & PairBits{present, present};
  }

 private:
  MASKL_INLINE Context context_for(i32 which) const {
    return context_of(batch, list.b, rows[which].head, list.sequence);
  }
  MASKL_INLINE i32 position_of(i32 which) const { return list.sequence.q.offset + rows[which].query; }
};

/// The list of the first query of a group's sequence.
MASKL_INLINE i32 first_list_of(const ListPlan& plan, const KeyList& group) {
  return group.first_head / plan.heads * plan.queries.slots + first_slot(plan, group.b);
}

/// A whole warp gives a group two runs, in order and apart, that hold the others of all its queries' lists.
MASKL_INLINE void join_others(const KeyList* lists, KeyList& group) {
  KeyRun joined[2] = {};
#pragma unroll 4
  for (i32 i = lane_index(); i < group.queries; i += warp_size) {
    const KeyList& list = lists[group.first_query + i];
    joined[0] = hull_of(joined[0], list.others[0]);
    joined[1] = hull_of(joined[1], list.others[1]);
  }
#pragma unroll
  for (KeyRun& run : joined) run = hull_over_warp(run);
  const bool overlap = joined[1].first < joined[0].end;
  group.others[0] = overlap ? hull_of(joined[0], joined[1]) : joined[0];
  group.others[1] = overlap ? KeyRun{} : joined[1];
}

}  // namespace maskl::device
