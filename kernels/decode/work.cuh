// The list of tiles that decoding visits, and how it is dealt out.
#pragma once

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
  if (sequence.q.len == 0 || sequence.q.len > max_decode_queries) return {};
  const i32 slot = first_slot(grid.batch.q, grid.rows, grid.sequences == 1 ? 0 : b);
  // Starts that make no sense can leave this sequence's slot to another, or to none.
  if (plan.rows[slot].first_query != 0) return {};
  SpanTiles tiles{0, all_lanes};
  for (i32 h = 0; h < grid.heads; ++h) {
    const TileWord word = plan.words[static_cast<i64>(h * grid.rows.slots + slot) * grid.key_spans.per_sequence + span];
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

/// The list is cut into parts of equal length, each run by one block for each key head. A segment is what one part
/// holds of one sequence, and has a place for its partial results.
struct Split {
  i32 origin;  ///< Where part 0 begins in the list.
  i32 tiles_per_part;
  i32 first_segment;  ///< A segment's number is this plus its part's.
};

/// Normally the whole list is cut at once, and the sequence's number keeps segments apart. For results that do not
/// depend on the rest of the batch, each sequence is cut alone.
MASKL_INLINE Split split_of(const DecodeArguments& args, i32 b) {
  constexpr i32 least_tiles_alone = 4;
  const i32* before = args.list.tiles_before;
  if (!args.batch_invariant) return {0, max(ceil_div(before[args.batch.sequences], args.parts), 1), b};
  return {before[b], max(ceil_div(before[b + 1] - before[b], args.parts), least_tiles_alone), b * args.parts};
}

/// A key head's rows are its query heads for the first query, then for the second, and so on. They fill blocks of 16.
/// With fewer blocks than warps, the spare warps take slices of the keys, and each slice has its own partial result.
template <i32 warps>
struct DecodeRows {
  i32 group;
  i32 count;
  i32 slices;

  MASKL_INLINE DecodeRows(const Batch& batch, const Sequence& sequence)
      : group(batch.heads / batch.kv_heads),
        count(group * sequence.q.len),
        slices(max(warps / ceil_div(max(count, 1), warp_rows), 1)) {}

  MASKL_INLINE i64 partial(const DecodeArguments& args, i32 segment, i32 kv_head, i32 slice, i32 row) const {
    return (static_cast<i64>(segment) * args.batch.kv_heads + kv_head) * args.partials_per_segment + slice * count +
           row;
  }
};

}  // namespace maskl::device
