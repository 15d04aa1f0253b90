// Turns the partial results of lists that were split into outputs.
#pragma once

#include "attention/partials.cuh"
#include "gather/segments.cuh"

namespace maskl::device {

/// Any number of blocks. A warp takes some columns of a row: the fewer, the more partial results there are to share
/// out.
template <class Config>
MASKL_INLINE void combine_lists_kernel(const GatherArguments& args) {
  constexpr i32 block_warps = list_combining_threads / warp_size;
  const ListPlan& plan = args.plan;
  let_next_kernel_start();
  const SplitCounts counts = is_foreign(args.stamp) ? SplitCounts{} : *args.deal.counts;
  const u32 rows = plan.heads * plan.queries.size;
  i32 row_lanes = warp_size;
  // While warps are to spare, each lane reads all its partial results at once.
  const auto has_spare_warps = [&] {
    return counts.lists * rows * ceil_div(Config::value_dim, 2 * row_lanes) <= gridDim.x * block_warps;
  };
  while (row_lanes > 4 &&
         counts.most_partials * row_lanes > (has_spare_warps() ? 1 : 2) * partials_in_flight * warp_size)
    row_lanes /= 2;
  const u32 pieces = ceil_div(Config::value_dim, 4 * row_lanes);

#pragma unroll 1
  for (u32 task = blockIdx.x * block_warps + warp_index(); task < counts.lists * rows * pieces;
       task += gridDim.x * block_warps) {
    const SplitList split = args.deal.splits[task / pieces / rows];
    const KeyList list = plan.lists[split.list];
    const i32 row = static_cast<i32>(task / pieces % rows);
    if (row >= list.queries * plan.heads) continue;
    const i32 column = 4 * (static_cast<i32>(task % pieces) * row_lanes + lane_index() % row_lanes);
    const ListRow place = ListRow::at(plan, list, row);
    const HeadEpilogue head(args, list.b, place.head, kv_head_of(plan.batch, list));
    const PartialRow partials{static_cast<i64>(split.first_partial) * rows + row, static_cast<i32>(rows),
                              column < Config::value_dim ? split.partials : 0};
    wait_for_previous_kernel();
    const Partial sum = sum_of_partials<Config>(args.partials, partials, column, row_lanes);
    Corner at = place.corner(plan, list);
    at.column = column;
    if (lane_index() < row_lanes && column < Config::value_dim) {
      head.store<typename Config::Element>(args.results, at, sum);
    }
  }
  // The next kernel takes this one's end for that of both.
  wait_for_previous_kernel();
}

}  // namespace maskl::device
