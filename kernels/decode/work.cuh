// The list of tiles that decoding visits, and how it is dealt out.
#pragma once

#include "abi/decode.h"
#include "plan/kept_tiles.cuh"
#include "plan/tiling.cuh"

namespace maskl::device {

/// A sequence's tiles in one span that some head keeps, and those that every head keeps whole.
struct SpanTiles {
  u32 kept;
  u32 full;
};

MASKL_INLINE SpanTiles tiles_in_span(const Plan& plan, i32 b, i32 span) {
  const Grid& grid = plan.grid;
  const Sequence sequence = sequence_of(grid.batch, b);
  if (sequence.q.len == 0 || sequence.q.len > plan.max_queries) return {};
  const i32 slot = first_slot(grid.batch.q, grid.rows, grid.sequences == 1 ? 0 : b);
  // Starts that make no sense can leave this sequence's slot to another, or to none.
  if (plan.rows[slot].first_query != 0) return {};
  SpanTiles tiles{0, all_lanes};
  for (i32 h = 0; h < grid.heads; ++h) {
    const TileWord word = words_of(plan, h * grid.rows.slots + slot)[span];
    tiles = {tiles.kept | word.kept, tiles.full & word.kept & ~word.dropped};
  }
  return tiles;
}

/// One block lists the kept tiles of every decoded sequence, in order. Each thread takes a span at a time.
MASKL_INLINE void list_kernel(const Plan& plan, const DecodeList& list) {
  wait_for_previous_kernel();
  const i32 spans = plan.grid.key_spans.per_sequence;
  const i32 sequences = plan.grid.batch.sequences;
  i32 carried = 0;
  for (i32 base = 0; base < sequences * spans; base += full_block_threads) {
    const i32 b = (base + static_cast<i32>(threadIdx.x)) / spans;
    const i32 span = (base + static_cast<i32>(threadIdx.x)) % spans;
    const SpanTiles tiles = b < sequences ? tiles_in_span(plan, b, span) : SpanTiles{};
    const i32 through_mine = warp_prefix_sum(__popc(tiles.kept));
    i32 index = sum_before_warp(__shfl_sync(all_lanes, through_mine, warp_size - 1), carried) + through_mine -
                __popc(tiles.kept);
    if (b < sequences && span == 0) list.tiles_before[b] = index;
    for (u32 left = tiles.kept; left != 0; left &= left - 1) {
      const i32 bit = __ffs(static_cast<i32>(left)) - 1;
      list.tiles[index++] = {b, (span * span_tiles + bit) * tile_keys + static_cast<i32>(tiles.full >> bit & 1)};
    }
  }
  if (threadIdx.x == 0) list.tiles_before[sequences] = carried;
}

/// The list is cut into parts of about equal length, each run by one block for each key head. A segment is what one
/// part holds of one sequence.
struct Split {
  i32 tiles_per_part;
  i32 longer_parts;  ///< So many of the first parts have one tile more.

  MASKL_INLINE i32 start_of_part(i32 part) const { return part * tiles_per_part + min(part, longer_parts); }
  MASKL_INLINE i32 part_of_tile(i32 tile) const {
    const bool is_in_longer = tile < longer_parts * (tiles_per_part + 1);
    return is_in_longer ? tile / (tiles_per_part + 1) : (tile - longer_parts) / tiles_per_part;
  }
};

MASKL_INLINE Split split_of(const DecodeArguments& args) {
  // Each further cut through a sequence makes a block start afresh. Only long parts gain more by using every block.
  constexpr i32 least_tiles_in_long_part = 24;
  const i32 tiles = args.list.tiles_before[args.batch.sequences];
  const i32 each = tiles / args.parts;
  const i32 left = tiles % args.parts;
  if (each >= least_tiles_in_long_part) return {each, left};
  return {max(each + (left != 0), 1), 0};
}

/// A block's first copy waits for a chain of reads: its part, its first tile, and that sequence's lengths. All threads
/// together fetch them into L2 at once, so that only the first read goes as far as memory.
MASKL_INLINE void prefetch_work(const DecodeArguments& args) {
  const Batch& batch = args.batch;
  const u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
  const auto prefetch = [&](const auto* list, u32 count) {
    if (list != nullptr && thread < count) asm volatile("prefetch.global.L2 [%0];" ::"l"(list + thread));
  };
  prefetch(args.list.tiles, batch.sequences * ceil_div(batch.kv.max_len, tile_keys));
  prefetch(args.list.tiles_before, batch.sequences);
  prefetch(batch.q.starts, batch.sequences + 1);
  prefetch(batch.kv.used, batch.sequences);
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
