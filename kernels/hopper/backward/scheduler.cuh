// The warp that claims backward's items, and gives each of their heads a step for every block of queries that it keeps.
#pragma once

#include "attention/backward/items.cuh"
#include "hopper/scheduler.cuh"

namespace maskl::device {

template <class Stream, i32 step_queries, bool halves_items = false>
class BackwardScheduler {
 public:
  MASKL_INLINE BackwardScheduler(const BackwardArguments& args, Stream& stream)
      : args_(args), plan_(args.plan), writer_(args.plan, stream) {}

  MASKL_INLINE void run() {
    writer_.run(args_.work, tickets_of(args_) + (halves_items ? args_.halved_items : 0), args_.work.keeps_order,
                [&](u32 ticket, Item& item) { take_keys(ticket, item); });
  }

 protected:
  MASKL_INLINE void take_keys(u32 ticket, Item& item) {
    const Claim claim = halves_items ? claim_keys_or_half(args_, ticket, item) : claim_keys(args_, ticket, item);
    if (claim.row == nullptr) return;
    writer_.open(*claim.row);
    const i32 heads = args_.work.heads_per_item;
    const i32 heads_per_tile = goes_head_by_head(*claim.row) ? 1 : heads;
    for (i32 head = 0; head < heads; head += heads_per_tile) stream_row(claim, head, head + heads_per_tile);
    writer_.close();
  }

  const BackwardArguments& args_;
  const Plan& plan_;
  StreamWriter<Stream, step_queries, true> writer_;

 private:
  /// Neighbouring rows run at about the same time, and should reach a column while it is still in L2. If they start at
  /// the same column, taking all heads at each keeps them level. If not, as in a window, that would spread them
  /// further.
  MASKL_INLINE bool goes_head_by_head(const TileRow& row) const {
    if (plan_.grid.heads > 1 || args_.work.keeps_order) return plan_.grid.heads > 1;
    const auto starts_alike = [&](i32 other) {
      return other >= 0 && other < plan_.grid.rows.slots && plan_.rows[other].end_tile == row.end_tile;
    };
    return !starts_alike(row.id - 1) && !starts_alike(row.id + 1);
  }

  MASKL_INLINE void stream_row(const Claim& claim, i32 first_head, i32 end_head) {
    TileRow row = plan_.grid.heads > 1 ? plan_.rows[claim.row->id + first_head * plan_.grid.rows.slots] : *claim.row;
    row.first_tile = max(row.first_tile, claim.first_tile);
    row.end_tile = min(row.end_tile, claim.end_tile);
    const Extent &keys = row.sequence.q, &queries = row.sequence.kv;
    const i32 whole_columns = row.first_query + plan_.grid.rows.size > keys.len ? 0 : queries.len;
    for_each_kept_tile(plan_, row, [&](KeptTile kept) {
#pragma unroll 1
      for (i32 head = first_head; head < end_head; ++head) writer_.add(kept, whole_columns, head);
    });
  }
};

}  // namespace maskl::device
