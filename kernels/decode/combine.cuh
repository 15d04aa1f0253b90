// Finishes the sequences that the decoding kernel split, those in teams, and those that keep no tile. Nothing runs
// beside it, so all of its latency shows: a warp waits for no other warp.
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
  const Membership membership = membership_of<Config>(args, b, sequence);
  const PartialPlaces own = places_of_sequence(args, b, membership, kv_head, rows.count);
  const bool has_work =
      sequence.q.len > 0 && sequence.q.len <= args.max_queries && !own.is_final && !is_foreign(args.stamp);
  if (!has_work) {
    // One warp always waits, so that this kernel never ends before the decoding kernel.
    if (head_of_batch == 0) wait_for_previous_kernel();
    return;
  }
  PartialPlaces shared{};
  if (membership.team >= 0) {
    const Team team = args.teams.teams[membership.team];
    shared = places_of_team(args, split_of_teams(*args.totals), membership.team, team, kv_head);
    shared.first = shared.of_row((membership.seat - team.first_seat) * rows.group);
  }
  const HeadEpilogue epilogue(args, b, h, kv_head);
  wait_for_previous_kernel();

  Corner at = corner_of(batch.q, sequence.q, b, h, 0);
  at.column = 4 * (static_cast<i32>(blockIdx.y) * args.row_lanes + lane_index() % args.row_lanes);
  const bool exists = at.column < Config::value_dim;
#pragma unroll 1
  for (i32 query = 0; query < sequence.q.len; ++query, ++at.row) {
    const auto sum_of = [&](const PartialPlaces& places) {
      const PartialRow row{places.of_row(query * rows.group + h % rows.group), 1, exists ? places.per_row : 0};
      return sum_of_partials<Config>(args.partials, row, at.column, args.row_lanes);
    };
    Partial sum = sum_of(own);
    if (shared.per_row > 0) sum.add({sum_of(shared)});
    if (exists && lane_index() < args.row_lanes) epilogue.store<typename Config::Element>(args.results, at, sum);
  }
}

}  // namespace maskl::device
