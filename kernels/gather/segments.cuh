// What a block of a gathering kernel works on: a tile of a list's rows, over some of its steps.
#pragma once

#include "abi/gather.h"
#include "ptx/common.cuh"

namespace maskl::device {

struct Segment {
  KeyList list;
  i32 id;
  i32 first_row;
  i32 end_row;
  i32 first_step;
  i32 steps;    ///< At least one.
  i32 partial;  ///< Negative if these are all of the list's steps.
};

/// Where one of a list's rows lies in q and in the results.
struct ListRow {
  i32 head;
  i32 query;  ///< From the start of the sequence.

  static MASKL_INLINE ListRow at(const ListPlan& plan, const KeyList& list, u32 row) {
    const u32 query = row / plan.heads;
    return {list.first_head + static_cast<i32>(row - query * plan.heads), list.first_query + static_cast<i32>(query)};
  }
  MASKL_INLINE Corner corner(const ListPlan& plan, const KeyList& list) const {
    return corner_of(plan.batch.q, list.sequence.q, list.b, head, query);
  }
};

MASKL_INLINE i32 kv_head_of(const Batch& batch, const KeyList& list) {
  return static_cast<i32>(static_cast<u32>(list.first_head) / (static_cast<u32>(batch.heads) / batch.kv_heads));
}

/// Neighbouring blocks take the row tiles of one list, and so read the same keys at the same time.
template <class Config>
class Segments {
 public:
  MASKL_INLINE explicit Segments(const GatherArguments& args) : args_(args), is_foreign_(is_foreign(args.stamp)) {}

  MASKL_INLINE bool next(Segment& segment) {
    while (args_.deal.parts > 0 ? next_of_part(segment) : next_in_turn(segment)) {
      ++taken_;
      segment.list = args_.plan.lists[segment.id];
      segment.end_row = min(segment.list.queries * args_.plan.heads, segment.first_row + Config::tile_rows);
      segment.steps = min(segment.steps, steps_in(segment.list, Config::tile_columns)) - segment.first_step;
      if (segment.first_row < segment.end_row) return true;
    }
    return false;
  }

 private:
  static constexpr i32 to_the_end = position_limit;

  MASKL_INLINE bool next_of_part(Segment& segment) const {
    const u32 part = blockIdx.x / args_.row_tiles;
    const Cut from = args_.deal.cuts[part], to = args_.deal.cuts[part + 1];
    const i32 rank = from.rank + taken_;
    if (is_foreign_ | (rank >= to.rank + min(to.step, 1))) return false;
    segment.id = taken_ == 0 && from.list >= 0 ? from.list : args_.deal.used_lists[rank];
    segment.first_row = static_cast<i32>(blockIdx.x - part * args_.row_tiles) * Config::tile_rows;
    segment.first_step = taken_ == 0 ? from.step : 0;
    segment.steps = rank == to.rank ? to.step : to_the_end;
    segment.partial = segment.first_step > 0 ? from.partial : (rank == to.rank ? to.partial - 1 : -1);
    return true;
  }

  /// From the last list to the first, since later queries tend to have more keys.
  MASKL_INLINE bool next_in_turn(Segment& segment) const {
    const i32 item = args_.plan.count * args_.row_tiles - 1 - static_cast<i32>(blockIdx.x + taken_ * gridDim.x);
    if (is_foreign_ | (item < 0)) return false;
    segment.id = static_cast<i32>(static_cast<u32>(item) / args_.row_tiles);
    segment.first_row = (item - segment.id * args_.row_tiles) * Config::tile_rows;
    segment.first_step = 0;
    segment.steps = to_the_end;
    segment.partial = -1;
    return true;
  }

  const GatherArguments& args_;
  const bool is_foreign_;
  i32 taken_ = 0;
};

}  // namespace maskl::device
