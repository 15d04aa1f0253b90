// The block's turns at dQ, which other warps take and pass for the consumers. Each is a trip to L2 behind all that the
// consumers have just sent there, and passing one takes longer than a step.
#pragma once

#include "attention/backward/turns.cuh"
#include "hopper/backward/storage.cuh"

namespace maskl::device {

/// Called by the loader, before it refills the step's stage.
template <class Config>
MASKL_INLINE void give_turn(const BackwardArguments& args, BackwardStorage<Config>& shared, u32 number) {
  constexpr u32 queries = Config::tile_columns;
  const Tile& tile = shared.stream.tile(number);
  GivenTurn given{.is_last = tile.is(Tile::stop)};
  if (!tile.is(Tile::blank | Tile::stop)) {
    const Item& item = shared.stream.item(tile.item);
    const i32 head = item.first_head + tile.head_in_item();
    const i64 block = query_block<queries>(args, item.b, head, item.sequence.q, tile.first_column);
    shared.queries_loaded.wait(number);
    Turn turn(args, item, head, tile.first_column / queries, block,
              uniform(shared.statistics[number % Config::stages].keepers));
    while (!turn.has_come()) turn.look();
    const Corner at = corner_of(args.batch.q, item.sequence.q, item.b, head, tile.first_column);
    given.rows = min(item.sequence.q.len - tile.first_column, static_cast<i32>(queries));
    given.share = DqShare(sums_at<Config>(args, block, 0, 0), turn.role(), given.rows);
    given.first_dq_row = row_of<typename Config::Element>(args.dq, at, 0);
    if constexpr (rows_are_ordered) {
      const Strided unordered{args.dq.data, args.dq.outer_stride, args.dq.head_stride, 0};
      given.first_dq_row = row_of<typename Config::Element>(unordered, at, 0);
      given.rows = first_entry_of(args.dq.order, at.outer, at.head) + at.row;
    }
    given.counter = turn.counter();
  }
  Barrier& filled = shared.turn_given.acquire(number);
  __syncwarp();
  if (elected()) {
    shared.turns[number % turn_slots] = given;
    filled.arrive();
  }
}

/// A warp of its own passes all the turns that have ended, with one fence.
template <class Shared>
MASKL_INLINE void run_passer(Shared& shared) {
  const auto parity_of = [](u32 number) { return number / turn_slots % 2; };
  for (u32 next = 0;;) {
    shared.turn_given.wait(next);
    if (shared.turns[next % turn_slots].is_last) return;
    shared.turn_ended[next % turn_slots].wait(parity_of(next));
    u32 end = next + 1;
    while (end < next + turn_slots && uniform(shared.turn_ended[end % turn_slots].test(parity_of(end)))) ++end;
    const u32 mine = next + lane_index();
    u32* const counter = mine < end ? shared.turns[mine % turn_slots].counter : nullptr;
    __syncwarp();
    for (; next < end; ++next) shared.turn_given.release(next);
    Turn::pass(counter);
  }
}

}  // namespace maskl::device
