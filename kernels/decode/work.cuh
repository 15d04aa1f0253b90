// How the lists of tiles that decoding visits are dealt out.
#pragma once

#include "abi/decode.h"
#include "ptx/mma.cuh"

namespace maskl::device {

/// Whether the kernel can run teams. Its family makes none otherwise.
template <class Config>
constexpr bool shares_prefixes = Config::paged&& has_tensor_cores<typename Config::Element>;

/// A list is cut into parts of about equal length, each run by one block for each key head. A segment is what one part
/// holds of one sequence or team.
struct Split {
  i32 first_part;
  i32 tiles_per_part;
  i32 longer_parts;  ///< So many of the first parts have one tile more.

  MASKL_INLINE i32 start_of_part(i32 part) const {
    return (part - first_part) * tiles_per_part + min(part - first_part, longer_parts);
  }
  MASKL_INLINE i32 part_of_tile(i32 tile) const {
    const bool is_in_longer = tile < longer_parts * (tiles_per_part + 1);
    const u32 size = tiles_per_part + (is_in_longer ? 1 : 0);
    return first_part + static_cast<i32>((tile - (is_in_longer ? 0 : longer_parts)) / size);
  }
};

MASKL_INLINE Split split_of(i32 tiles, i32 first_part, i32 parts) {
  // Each further cut through a sequence makes a block start afresh. Only long parts gain more by using every block.
  constexpr i32 least_tiles_in_long_part = 24;
  const i32 each = tiles / parts;
  const i32 left = tiles % parts;
  if (each >= least_tiles_in_long_part) return {first_part, each, left};
  return {first_part, max(each + (left != 0), 1), 0};
}

MASKL_INLINE Split split_of_sequences(const DecodePlan& plan, const DecodeTotals& totals) {
  return split_of(totals.tiles, totals.team_parts, plan.parts - totals.team_parts);
}
MASKL_INLINE Split split_of_teams(const DecodeTotals& totals) {
  return split_of(totals.team_tiles, 0, max(totals.team_parts, 1));
}

/// Calls run(owner, first tile, tiles) for each of a part's segments.
template <class Run>
MASKL_INLINE void for_each_segment(const DecodeList& list, i32 tiles, const Split& split, i32 part, Run run) {
  const i32 end = uniform(min(split.start_of_part(part + 1), tiles));
  for (i32 begin = uniform(split.start_of_part(part)); begin < end;) {
    const i32 owner = uniform(list.tiles[begin].owner);
    const i32 count = uniform(min(list.tiles_before[owner + 1], end) - begin);
    run(owner, begin, count);
    begin += count;
  }
}

/// A block's first copy waits for a chain of reads: its part, its first tile, and that sequence's lengths. All
/// threads together fetch them into L2 at once, so that only the first read goes as far as memory.
template <class Config>
MASKL_INLINE void prefetch_work(const DecodeArguments& args) {
  const Batch& batch = args.batch;
  const u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
  const auto prefetch = [&](const auto* list, u32 count) {
    if (list != nullptr && thread < count) prefetch_line(list + thread);
  };
  prefetch(args.list.tiles, batch.sequences * ceil_div(batch.kv.max_len, tile_keys));
  prefetch(args.list.tiles_before, batch.sequences);
  prefetch(batch.q.starts, batch.sequences + 1);
  prefetch(batch.kv.used, batch.sequences);
  if constexpr (shares_prefixes<Config>) {
    prefetch(args.teams.memberships, batch.sequences);
    prefetch(args.teams.teams, batch.sequences / 2);
    prefetch(args.teams.list.tiles_before, batch.sequences / 2);
    prefetch(args.teams.seated, args.teams.seats);
  }
}

/// A key head's rows are its query heads for the first query, then for the second, and so on. They fill blocks of 16.
/// With fewer blocks than warps, the spare warps take slices of the keys.
template <i32 warps>
struct DecodeRows {
  i32 group;
  i32 count;
  i32 slices;

  MASKL_INLINE DecodeRows(const Batch& batch, const Sequence& sequence)
      : group(batch.heads / batch.kv_heads),
        count(group * sequence.q.len),
        slices(max(warps / ceil_div(max(count, 1), warp_rows), 1)) {}
};

}  // namespace maskl::device
