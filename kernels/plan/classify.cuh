// Decides tiles by proof: spans first, then the tiles of each span that is left open.
#pragma once

#include "plan/kept_tiles.cuh"
#include "plan/summaries.cuh"

namespace maskl::device {

/// Gives the warp's undecided tiles their slots, and lists those that fit for the settling kernel.
MASKL_INLINE void reserve_slots(const Plan& plan, TileWord& word, i32 row, i32 span) {
  const i32 wanted = __popc(word.tried);
  const i32 through_mine = warp_prefix_sum(wanted);
  u64 base = 0;
  if (lane_index() == warp_size - 1) base = atomicAdd(plan.tried_count, static_cast<u64>(through_mine));
  base = __shfl_sync(all_lanes, base, warp_size - 1) + (through_mine - wanted);
  const u32 capacity = plan.capacity;
  word.first_slot = base < capacity ? static_cast<u32>(base) : capacity;
  u32 slot = word.first_slot;
  for (u32 left = word.tried; left != 0 && slot < capacity; left &= left - 1) {
    plan.tried[slot++] = {row, span * span_tiles + __ffs(static_cast<i32>(left)) - 1};
  }
}

/// A warp fills in the words of one row, and returns how many tiles the row may keep.
template <class Mask>
MASKL_INLINE i32 classify_row(const Plan& plan, const typename Mask::Data& data, const Context& c, TileRow& row) {
  const Grid& grid = plan.grid;
  const Extent& kv = c.sequence.kv;
  const i32 lane = lane_index();
  const Interval queries = interval_of(c.sequence.q, grid.rows.size, row.first_query / grid.rows.size);
  const RowSummaries<Mask> summaries(plan, c, row);
  const i32 tiles = ceil_div(kv.len, grid.tile_columns);
  // A lane takes 32 times as long over a span's box as over a tile's, which pays only if most lanes have a span.
  const bool tries_spans = !Mask::reads_boxes || tiles > warp_size / 2 * span_tiles;

  i32 weight = 0;
  for (i32 base = 0; base < grid.key_spans.per_sequence; base += warp_size) {
    const i32 span = base + lane;
    TileWord word{};
    bool is_open = span * span_tiles < tiles;
    if (is_open && tries_spans) {
      const auto proof = Mask::bounds(data, c, queries, summaries.of_queries(),
                                      interval_of(kv, grid.key_spans.size, span), summaries.of_span(span));
      if (proof.must_keep) word.kept = low_bits(tiles - span * span_tiles);
      is_open = proof.may_keep && !proof.must_keep;
    }
    for (u32 open = __ballot_sync(all_lanes, is_open); open != 0; open &= open - 1) {
      const i32 owner = __ffs(static_cast<i32>(open)) - 1;
      const i32 tile = min((base + owner) * span_tiles + lane, tiles - 1);
      const auto proof = Mask::bounds(data, c, queries, summaries.of_queries(),
                                      interval_of(kv, grid.tile_columns, tile), summaries.of_tile(tile));
      const u32 inside = low_bits(tiles - (base + owner) * span_tiles);
      const u32 full = __ballot_sync(all_lanes, proof.must_keep) & inside;
      const u32 possible = __ballot_sync(all_lanes, proof.may_keep) & inside;
      if (lane == owner) word = {full, 0, possible & ~full, 0};
    }
    if (__any_sync(all_lanes, word.tried != 0)) reserve_slots(plan, word, row.id, span);
    if (span < grid.key_spans.per_sequence) {
      words_of(plan, row.id)[span] = word;
    }
    const u32 live = __ballot_sync(all_lanes, (word.kept | word.tried) != 0);
    if (live != 0) {
      const i32 my_first = span * span_tiles + __ffs(static_cast<i32>(word.kept | word.tried)) - 1;
      if (row.end_tile == 0) row.first_tile = __shfl_sync(all_lanes, my_first, __ffs(static_cast<i32>(live)) - 1);
      row.end_tile =
          __shfl_sync(all_lanes, span * span_tiles + highest_bit(word.kept | word.tried) + 1, highest_bit(live));
    }
    weight += __popc(word.kept | word.tried);
  }
  return warp_sum(weight);
}

/// One warp for each row of tiles.
template <class Mask>
MASKL_INLINE void classify_kernel(const Plan& plan, const typename Mask::Data& data) {
  const Grid& grid = plan.grid;
  const i32 id = static_cast<i32>(blockIdx.x * (blockDim.x / warp_size)) + warp_index();
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (id >= grid.heads * grid.rows.slots) return;
  const Piece piece = piece_at(grid.sequences, grid.batch.q, grid.rows, id % grid.rows.slots);
  const Sequence sequence = sequence_of(grid.batch, piece.b);
  TileRow row{sequence, piece.b, -1, id};
  i32 weight = -1;
  const bool is_mine = sequence.q.len >= plan.min_queries && sequence.q.len <= plan.max_queries;
  if (is_mine && is_inside(sequence.q, grid.rows.size, piece.index)) {
    row.first_query = piece.index * grid.rows.size;
    weight = classify_row<Mask>(plan, data, context_of(grid.batch, piece.b, id / grid.rows.slots, sequence), row);
  }
  if (lane_index() == 0) {
    plan.rows[id] = row;
    plan.weights[id] = weight;
  }
}

}  // namespace maskl::device
