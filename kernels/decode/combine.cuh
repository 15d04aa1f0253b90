// Finishes the sequences that the decoding kernel split, and those that keep no tile. Nothing runs beside it, so all of
// its latency shows: a warp waits for no other warp.
#pragma once

#include "decode/partials.cuh"

namespace maskl::device {

/// A warp takes one sequence and head, and the columns that blockIdx.y picks.
template <class Config>
MASKL_INLINE void combine_kernel(const DecodeArguments& args) {
  let_next_kernel_start();
  const Batch& batch = args.batch;
  const u32 head_of_batch = blockIdx.x * combining_warps + warp_index();
  const i32 b = static_cast<i32>(head_of_batch / batch.heads);
  const i32 h = static_cast<i32>(head_of_batch % batch.heads);
  if (b >= batch.sequences) return;
  const Sequence sequence = sequence_of(batch, b);
  const DecodeRows<Config::warps> rows(batch, sequence);
  const i32 kv_head = h / rows.group;
  const PartialPlaces places = partial_places(args, b, kv_head, rows.count);
  const HeadEpilogue epilogue(args, h, kv_head);
  const bool has_work = sequence.q.len <= args.max_queries && places.per_row != 1 && !is_foreign(args.stamp);
  // One warp always waits, so that this kernel never ends before the decoding kernel.
  if (has_work || head_of_batch == 0) wait_for_previous_kernel();
  if (!has_work) return;

  Corner at = corner_of(batch.q, sequence.q, b, h, 0);
  at.column = 4 * (static_cast<i32>(blockIdx.y) * args.row_lanes + lane_index() % args.row_lanes);
  const bool exists = at.column < Config::value_dim;
#pragma unroll 1
  for (i32 query = 0; query < sequence.q.len; ++query, ++at.row) {
    const i64 first = places.first + static_cast<i64>(query * rows.group + h % rows.group) * places.per_row;
    const Partial sum =
        sum_of_partials<Config>(args.partials, {first, 1, exists ? places.per_row : 0}, at.column, args.row_lanes);
    if (exists && lane_index() < args.row_lanes) epilogue.store<typename Config::Element>(args.results, at, sum);
  }
}

}  // namespace maskl::device
