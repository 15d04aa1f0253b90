// The linear passes: running counts, per-token values, and their summaries over tiles and spans.
#pragma once

#include "language/reads.cuh"
#include "plan/tiling.cuh"

namespace maskl::device {

static_assert(full_block_threads == span_tiles * warp_size, "one warp for each tile of a span");

/// A block writes the running count of `value` along `row`. A row that is out of range counts nothing.
template <class Element, class Value>
MASKL_INLINE void fill_counts(const Table<i32>& table, const Context& c, const Row<Element>& row, Value value) {
  if ((c.b != 0 && table.sequence_stride == 0) || (c.h != 0 && table.head_stride == 0)) return;
  constexpr i32 rounds = 8;

  i32* counts = table_row(table, c);
  const i32 warp = warp_index();
  const u32 len = static_cast<u32>(table.len);
  i32 carried = 0;
  for (u32 base = 0; base < len; base += full_block_threads * rounds) {
    const u32 first = base + warp * warp_size * rounds + lane_index();
    u32 matches[rounds];
    i32 total = 0;
#pragma unroll
    for (i32 round = 0; round < rounds; ++round) {
      const u32 i = first + round * warp_size;
      matches[round] = __ballot_sync(all_lanes, i < row.len && row[i] == value);
      total += __popc(matches[round]);
    }
    i32 before = sum_before_warp(total, carried);
#pragma unroll
    for (i32 round = 0; round < rounds; ++round) {
      const u32 i = first + round * warp_size;
      if (i < len) counts[i] = before + __popc(matches[round] & low_bits(lane_index() + 1));
      before += __popc(matches[round]);
    }
  }
}

/// Block (plane, table) fills that count table for that sequence and head.
template <class Program>
MASKL_INLINE void count_kernel(const Grid& grid, const typename Program::Data& data) {
  wait_for_previous_kernel();
  const i32 b = static_cast<i32>(blockIdx.x) / grid.heads;
  const i32 h = static_cast<i32>(blockIdx.x) % grid.heads;
  Program::fill_count_table(data, context_of(grid.batch, b, h, sequence_of(grid.batch, b)), blockIdx.y);
}

template <class Summary>
MASKL_INLINE Summary merged_over_warp(Summary summary) {
  constexpr i32 words = sizeof(Summary) / sizeof(u32);
  if constexpr (words > 0) {
    for (i32 step = 1; step < warp_size; step *= 2) {
      u32 bits[words];
      memcpy(bits, &summary, sizeof(summary));
#pragma unroll
      for (i32 i = 0; i < words; ++i) bits[i] = __shfl_xor_sync(all_lanes, bits[i], step);
      Summary other;
      memcpy(&other, bits, sizeof(other));
      summary.merge(other);
    }
  }
  return summary;
}

/// A block visits each token of one span, which fills the token tables, and stores the summaries that it gets back.
/// Merging is idempotent, so a lane or a warp with nothing left to visit repeats the last token.
template <class Summary, bool of_keys, class Data>
MASKL_INLINE void summarise_span(const Plan& plan, const Data& data, i32 span) {
  const Grid& grid = plan.grid;
  const Tiling& spans = of_keys ? grid.key_spans : grid.query_spans;
  const Piece piece = piece_at(grid.sequences, of_keys ? grid.batch.kv : grid.batch.q, spans, span % spans.slots);
  const Context c = context_of(grid.batch, piece.b, span / spans.slots, sequence_of(grid.batch, piece.b));
  const Extent extent = of_keys ? c.sequence.kv : c.sequence.q;
  if (!is_inside(extent, spans.size, piece.index)) return;

  const i32 size = of_keys ? grid.tile_columns : grid.rows.size;
  const i32 warp = warp_index();
  const Interval tile = interval_of(extent, size, min(piece.index * span_tiles + warp, ceil_div(extent.len, size) - 1));
  Summary summary = Summary::visit(data, c, min(tile.first + lane_index(), tile.last));
#pragma unroll 1
  for (i32 position = tile.first + warp_size + lane_index(); position <= tile.last; position += warp_size) {
    summary.merge(Summary::visit(data, c, position));
  }
  if constexpr (!Summary::is_empty) {
    summary = merged_over_warp(summary);
    Summary* of_tiles = static_cast<Summary*>(of_keys ? plan.key_summaries : plan.query_summaries) +
                        static_cast<i64>(span) * span_tiles;
    if (lane_index() == 0) of_tiles[warp] = summary;
    if constexpr (of_keys) {
      __syncthreads();
      if (warp != 0) return;
      summary = merged_over_warp(of_tiles[lane_index()]);
      if (lane_index() == 0) static_cast<Summary*>(plan.span_summaries)[span] = summary;
    }
  }
}

/// One block for each span of queries, then one for each span of keys.
template <class Program>
MASKL_INLINE void summarise_kernel(const Plan& plan, const typename Program::Data& data) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  // Clearing this for the next kernel saves a launch.
  if (blockIdx.x == 0 && threadIdx.x == 0 && plan.tried_count != nullptr) *plan.tried_count = 0;
  const i32 query_blocks = plan.grid.heads * plan.grid.query_spans.slots;
  const i32 block = static_cast<i32>(blockIdx.x);
  if (block < query_blocks) {
    summarise_span<typename Program::QuerySummary, false>(plan, data, block);
  } else {
    summarise_span<typename Program::KeySummary, true>(plan, data, block - query_blocks);
  }
}

}  // namespace maskl::device
