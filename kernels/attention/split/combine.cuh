// Turns the partial results of a forward kernel's split rows into outputs.
#pragma once

#include "attention/items.cuh"
#include "attention/partials.cuh"

namespace maskl::device {

/// A block for each part's ticket finishes an equal share of its row, so each reads about one tile however many parts
/// there are.
template <class Config>
MASKL_INLINE void combine_parts_kernel(const ForwardArguments& args) {
  constexpr i32 row_units = Config::value_dim / 4;
  __shared__ Item item;
  __shared__ const TileRow* claimed;
  let_next_kernel_start();
  if (warp_index() == 0) {
    const u32 part_tickets = part_tickets_of(args.plan, args.work);
    const TileRow* found =
        blockIdx.x < part_tickets ? claim_item<false>(args.plan, args.work, blockIdx.x, part_tickets, item) : nullptr;
    if (lane_index() == 0) claimed = found;
  }
  __syncthreads();
  if (claimed == nullptr) {
    // So that this kernel never ends before the forward kernel.
    if (blockIdx.x == 0) wait_for_previous_kernel();
    return;
  }

  const i32 part = claimed->part, parts = claimed->parts;
  const i32 queries = min(item.sequence.q.len - item.first_row, args.plan.grid.rows.size);
  const i32 units = args.work.heads_per_item * queries * row_units;
  const i32 share = ceil_div(units, parts);
  const i32 end = min((part + 1) * share, units);
  const i32 warp_units = max(warp_size >> highest_bit(2 * ceil_div(parts, partials_in_flight) - 1), 1);
  const i32 stride = static_cast<i32>(args.work.copies) * Config::tile_rows;
  const i64 first = static_cast<i64>(blockIdx.x) * Config::tile_rows - part * stride;
  wait_for_previous_kernel();

#pragma unroll 1
  for (i32 base = part * share + warp_index() * warp_units; base < end;
       base += part_combining_threads / warp_size * warp_units) {
    const i32 unit = min(base + lane_index() % warp_units, end - 1);
    const i32 head = unit / row_units / queries;
    const i32 query = unit / row_units % queries;
    Corner at =
        corner_of(args.plan.grid.batch.q, item.sequence.q, item.b, item.first_head + head, item.first_row + query);
    at.column = unit % row_units * 4;
    const HeadEpilogue epilogue(args, at.head, item.kv_head);
    const Partial sum = sum_of_partials<Config>(
        args.partials, {first + head * args.plan.grid.rows.size + query, stride, parts}, at.column, warp_units);
    if (lane_index() < min(warp_units, end - base)) epilogue.store<typename Config::Element>(args.results, at, sum);
  }
}

}  // namespace maskl::device
