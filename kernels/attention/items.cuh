// The items of work in a plan, and the order in which blocks take them. Rows and columns are the plan's: queries and
// keys in the forward pass, and keys and queries in the backward pass.
#pragma once

#include "ptx/common.cuh"

namespace maskl::device {

/// A row of tiles for some heads of one sequence.
struct alignas(16) Item {
  Sequence sequence;
  i32 b;
  i32 first_row;
  i32 first_head;
  i32 kv_head;
  u32 ticket;
  bool is_part;  ///< Of a split row, whose ticket then numbers its partial results; in backward, of a halved item.
};

/// The tiles of a row that an item takes. The row is null if the ticket is unused.
struct Claim {
  static constexpr i32 all_tiles = 0x7fffffff;

  const TileRow* row = nullptr;
  i32 first_tile = 0;
  i32 end_tile = all_tiles;
};

/// One for each stream: its launches run one after another, and each leaves the counter at zero.
__device__ u32 ticket_counters[stream_counters];

/// Called by a whole warp. The last of a launch's `draws` wraps the counter to zero.
MASKL_INLINE u32 draw_ticket(const Work& work, u32 draws) {
  u32* counter = work.counter != nullptr ? work.counter : &ticket_counters[work.counter_index];
  u32 drawn = 0;
  if (lane_index() == 0) drawn = atomicInc(counter, draws - 1);
  return __shfl_sync(all_lanes, drawn, 0);
}

/// How many tickets go to the parts of split rows, which come before all others.
MASKL_INLINE u32 part_tickets_of(const Plan& plan, const Work& work) {
  return plan.splits.capacity > 0 ? min(static_cast<u32>(*plan.splits.used), plan.splits.capacity) * work.copies : 0;
}

/// What a ticket stands for: an entry in each head's list of rows, and one of that row's copies.
struct Ticket {
  u32 entry;
  u32 copy;
};

/// Tickets go by section, then run of copies, then rank in the section, then copy.
template <bool is_backward>
MASKL_INLINE Ticket ticket_of_row(const Plan& plan, const Work& work, u32 ticket) {
  const Grid& grid = plan.grid;
  // Under a causal mask the heaviest sections are the last of queries and the first of keys, so those go first.
  const u32 section_items = plan.section_rows * work.copies;
  const u32 section_begin = (is_backward ? ticket : work.items - 1 - ticket) / section_items * plan.section_rows;
  const u32 section_rows = min(plan.section_rows, grid.rows.slots - section_begin);
  const u32 rows_before = is_backward ? section_begin : grid.rows.slots - section_begin - section_rows;
  u32 rest = ticket - rows_before * work.copies;
  const u32 last_run = rows_before + section_rows == grid.rows.slots ? work.last_run : work.copies;
  const u32 first_copy = min(rest / (section_rows * work.copies_per_run) * work.copies_per_run, last_run);
  rest -= first_copy * section_rows;
  const u32 run_copies = min(work.copies - first_copy, first_copy == last_run ? work.copies : work.copies_per_run);
  const u32 rank = rest / run_copies;
  return {section_begin + rank, first_copy + rest - rank * run_copies};
}

/// Returns the ticket's row, or null if that is unused. The warp's first lane writes `item`.
template <bool is_backward>
MASKL_INLINE const TileRow* claim_item(const Plan& plan, const Work& work, u32 ticket, u32 part_tickets, Item& item) {
  const Grid& grid = plan.grid;
  const bool is_part = !is_backward && ticket < part_tickets;
  const auto [entry, copy] = is_part ? Ticket{ticket / work.copies, ticket % work.copies}
                                     : ticket_of_row<is_backward>(plan, work, ticket - part_tickets);
  const u32 head_in_batch = copy * work.heads_per_item;
  const u32 shared_b = head_in_batch / grid.batch.heads;
  const u32 head = head_in_batch - shared_b * grid.batch.heads;
  const u32 plane = grid.heads == 1 ? 0 : head;
  const TileRow* row =
      entry + (is_part ? plan.splits.parts + plane * plan.splits.capacity : plan.schedule + plane * grid.rows.slots);
  const i32 first_row = row->first_query;
  if (is_foreign(work.stamp) | (first_row < 0)) return nullptr;
  if (lane_index() == 0) {
    const u32 kv_head = head / (static_cast<u32>(grid.batch.heads) / grid.batch.kv_heads);
    item = Item{row->sequence,
                static_cast<i32>(row->b + shared_b),
                first_row,
                static_cast<i32>(head),
                static_cast<i32>(kv_head),
                ticket,
                is_part};
  }
  return row;
}

}  // namespace maskl::device
