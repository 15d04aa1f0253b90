// The warp that claims the sweeps' items: rows of the transposed plan for dK and dV, and then its columns for dQ.
#pragma once

#include "attention/backward/turns.cuh"
#include "hopper/backward/scheduler.cuh"
#include "hopper/backward/sweeps/storage.cuh"

namespace maskl::device {

template <class Config>
class SweepScheduler : BackwardScheduler<decltype(SweepStorage<Config>::stream), warpgroup_rows> {
  using Shared = SweepStorage<Config>;
  using Rows = BackwardScheduler<decltype(Shared::stream), warpgroup_rows>;
  using Rows::args_;
  using Rows::writer_;

 public:
  MASKL_INLINE SweepScheduler(const BackwardArguments& args, Shared& shared)
      : Rows(args, shared.stream), shared_(shared) {}

  MASKL_INLINE void run(u32 team) {
    const u32 rows = tickets_of(args_);
    const u32 row_tickets = Shared::sums_both ? rows : 2 * rows;
    const u32 columns = args_.batch.heads * args_.query_blocks.slots;
    const auto take = [&](u32 ticket, Item& item) {
      const Sweep sweep = ticket < rows ? Sweep::keys : (ticket < row_tickets ? Sweep::values : Sweep::queries);
      if (lane_index() == 0) shared_.sweeps[&item - shared_.stream.items] = sweep;
      if (sweep == Sweep::queries) {
        take_queries(ticket - row_tickets, item);
      } else {
        Rows::take_keys(sweep == Sweep::keys ? ticket : ticket - rows, item);
      }
    };
    writer_.run(args_.work, row_tickets + columns, false, take, Shared::teams, team);
  }

 private:
  /// One key head's blocks run together, so that its keys stay in L2, and the last, which tend to keep most, go first.
  /// A block that keeps nothing has been cleared already.
  MASKL_INLINE void take_queries(u32 ticket, Item& item) {
    const u32 group = static_cast<u32>(args_.batch.heads) / args_.batch.kv_heads;
    const u32 slots = args_.query_blocks.slots;
    const u32 kv_head = ticket / group / slots;
    const QueryBlock block(args_, kv_head * group + ticket % group, slots - 1 - ticket / group % slots);
    if (block.rows <= 0 || is_foreign(args_.work.stamp)) return;
    i32 left = statistics_of<Config>(args_, block.number).keepers;
    i32 first = max(args_.dq_turns[block.number].first_keeper, 0);
    if (left == 0) return;
    if (lane_index() == 0) {
      item = {block.sequence, block.b, block.index * Shared::tokens, block.head, static_cast<i32>(kv_head)};
    }
    const Keepers keepers(args_.plan, block.b, block.head, block.index);
    const i32 keys = block.sequence.kv.len, bit = block.index % span_tiles;
    const i32 whole_keys = block.rows < Shared::tokens ? 0 : keys;
    writer_.open({});
    for (; left > 0 && first * Shared::tokens < keys; first += warp_size) {
      const i32 mine = first + lane_index();
      const KeptSpan span{mine < ceil_div(keys, Shared::tokens) ? keepers.word(mine) : TileWord{}, mine - bit};
      const KeptTile tile = span.tile(bit);
      for (u32 kept = __ballot_sync(all_lanes, (span.word.kept >> bit & 1) != 0); kept != 0; kept &= kept - 1, --left)
        writer_.add(from_lane(tile, __ffs(static_cast<i32>(kept)) - 1), whole_keys);
    }
    writer_.close();
  }

  Shared& shared_;
};

}  // namespace maskl::device
