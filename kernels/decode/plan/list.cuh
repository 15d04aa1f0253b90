// Lists the tiles that decoding visits: those that each team shares, and the rest of each sequence's.
#pragma once

#include "decode/plan/teams.cuh"

namespace maskl::device {

/// A span's tiles, and where the first of them is listed.
struct alignas(16) PlacedSpan {
  SpanTiles tiles;
  i32 owner;
  i32 index;
};

/// The block lists tiles_of(owner, span) in order, and returns how many that is. A thread counts a span, and then a
/// warp writes it.
template <class TilesOf>
MASKL_INLINE i32 fill_list(const DecodeList& list, i32 owners, i32 spans, PlacedSpan* placed, TilesOf tiles_of) {
  i32 carried = 0;
  for (i32 base = 0; base < owners * spans; base += full_block_threads) {
    const u32 mine = base + threadIdx.x;
    const i32 count = min(owners * spans - base, full_block_threads);
    const auto owner = static_cast<i32>(mine / spans);
    const SpanTiles tiles = threadIdx.x < count ? tiles_of(owner, mine % spans) : SpanTiles{};
    const i32 index = sum_before_thread(__popc(tiles.kept), carried);
    if (threadIdx.x < count && mine % spans == 0) list.tiles_before[owner] = index;
    placed[threadIdx.x] = {tiles, owner, index};
    __syncthreads();
#pragma unroll 1
    for (u32 i = warp_index(); i < count; i += full_block_threads / warp_size) {
      const PlacedSpan span = placed[i];
      const i32 bit = lane_index();
      if ((span.tiles.kept >> bit & 1) == 0) continue;
      const u32 key = ((base + i - span.owner * spans) * span_tiles + bit) * tile_keys;
      list.tiles[span.index + __popc(span.tiles.kept & low_bits(bit))] = {
          span.owner, static_cast<i32>(key + (span.tiles.full >> bit & 1))};
    }
  }
  if (threadIdx.x == 0) list.tiles_before[owners] = carried;
  return carried;
}

/// Leaves each team the tiles that all its members keep.
MASKL_INLINE void intersect_members(const Plan& plan, const Teams& teams) {
  const i32 spans = plan.grid.key_spans.per_sequence;
  __syncthreads();
  for (i32 i = static_cast<i32>(threadIdx.x); i < plan.grid.batch.sequences * spans; i += full_block_threads) {
    const Membership membership = teams.memberships[i / spans];
    const SpanTiles tiles = tiles_in_span(plan, i / spans, i % spans);
    if (membership.queries == 0) continue;
    SpanTiles& shared = teams.spans[membership.team * spans + i % spans];
    atomicAnd(&shared.kept, tiles.kept);
    atomicAnd(&shared.full, tiles.full);
  }
  __syncthreads();
}

/// So that the blocks of both lists end together.
MASKL_INLINE i32 parts_for_teams(const ListArguments& args, i32 sequences, i32 teams, const DecodeTotals& totals) {
  __syncthreads();
  i32 listed = 0;
  for (i32 b = static_cast<i32>(threadIdx.x); b < sequences; b += full_block_threads)
    listed += args.list.tiles_before[b + 1] > args.list.tiles_before[b] ? 1 : 0;
  const float of_sequences = totals.tiles + args.owner_cost * block_sum(listed);
  const float of_teams = args.team_tile_cost * totals.team_tiles + args.owner_cost * teams;
  const auto wanted = static_cast<i32>(rintf(args.parts * of_teams / (of_teams + of_sequences)));
  return min(max(wanted, 1), min(args.parts - 1, totals.team_tiles));
}

/// One block.
MASKL_INLINE void list_kernel(const Plan& plan, const ListArguments& args) {
  let_next_kernel_start();
  const i32 teams = args.teams.seats > 0 ? form_teams(plan, args) : 0;
  wait_for_previous_kernel();
  const i32 spans = plan.grid.key_spans.per_sequence;
  const i32 sequences = plan.grid.batch.sequences;
  // Atomics have changed them behind L1.
  const auto tiles_of_team = [&](i32 team, i32 span) {
    const SpanTiles& tiles = args.teams.spans[team * spans + span];
    return SpanTiles{__ldcg(&tiles.kept), __ldcg(&tiles.full)};
  };
  __shared__ PlacedSpan placed[full_block_threads];
  DecodeTotals totals{};
  if (teams > 0) {
    intersect_members(plan, args.teams);
    totals.team_tiles = fill_list(args.teams.list, teams, spans, placed, tiles_of_team);
  }
  totals.tiles = fill_list(args.list, sequences, spans, placed, [&](i32 b, i32 span) {
    const Membership membership = teams > 0 ? args.teams.memberships[b] : Membership{};
    const u32 shared = membership.queries > 0 ? tiles_of_team(membership.team, span).kept : 0;
    const SpanTiles tiles = tiles_in_span(plan, b, span);
    return SpanTiles{tiles.kept & ~shared, tiles.full};
  });
  if (totals.team_tiles > 0) totals.team_parts = parts_for_teams(args, sequences, teams, totals);
  if (threadIdx.x == 0) *args.totals = totals;
}

}  // namespace maskl::device
