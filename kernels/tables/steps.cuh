// What a block of the table kernel owns, and how it finds its steps. A step is one sequence's and head's pairs in one
// of its tiles.
#pragma once

#include "abi/tables.h"
#include "attention/backward/turns.cuh"
#include "language/lookup.cuh"

namespace maskl::device {

struct alignas(16) TableStep {
  Sequence sequence;
  i32 b, h, kv_head;
  i32 first_query, first_key;  ///< Of the tile, from the start of the sequence. A table's tile may begin before it.
  i32 tile : 30;               ///< Along the block's row.
  u32 is_partial : 1;          ///< The mask may drop some of its pairs.
  u32 keeps_the_same : 1;      ///< As the step before it.
};
static_assert(sizeof(TableStep) == table_step_bytes);

/// Its readers are a rectangle of sequences by heads, of which some may read another plane.
struct TableRun {
  i64 in_table, in_gradient;  ///< Where the plane starts, for a gradient that is stored.
  i32 plane, part;
  i32 first_row;
  i32 first_tile, end_tile;
  i32 first_b, first_h, heads;
  Sequence sequence;          ///< That of first_b, for a gradient that is scattered.
  i32 first_reader, readers;  ///< This part's.
  i32 wraps;                  ///< The ways for an index to fall in a tile: 1, or 4 if either may be negative.
};

template <class Config>
constexpr bool stores_gradient = Config::query_axis >= 0;

template <class Config, class Score>
struct TablePlanes {
  static constexpr u32 plane_axes = ~(1U << Config::query_axis | 1U << Config::key_axis);
  using Lookup = typename Score::Lookup;

  /// Where a sequence's first pair is, for one head.
  struct Reader {
    i32 plane;  ///< Negative if it is out of range.
    i32 row, column;
  };

  static MASKL_INLINE Reader reader(const typename Score::Data& data, const Context& c) {
    const auto indices = indices_at<Score>(data, c, Score::head(data, c), c.sequence.q.offset, c.sequence.kv.offset);
    const TableOffset plane = layout_of(Lookup::table(data)).row_major(plane_axes).offset_of(indices, plane_axes);
    return {plane.is_inside ? static_cast<i32>(plane.elements) : -1, indices.at[Config::query_axis],
            indices.at[Config::key_axis]};
  }

  static MASKL_INLINE i64 offset_of(const TableLayout<Lookup::rank>& layout, u32 plane) {
    i64 offset = 0;
#pragma unroll
    for (i32 axis = Lookup::rank - 1; axis >= 0; --axis) {
      if ((plane_axes >> axis & 1) == 0) continue;
      offset += plane % layout.size(axis) * layout.axes[axis].stride;
      plane /= layout.size(axis);
    }
    return offset;
  }
};

/// A thread for each sequence and head. Only those at the ends of a run of sequences can move a bound.
template <class Config, class Score>
MASKL_INLINE void find_readers_kernel(const Batch& batch, const TableArguments& tables,
                                      const typename Score::Data& data) {
  const u32 index = blockIdx.x * blockDim.x + threadIdx.x;
  const i32 b = static_cast<i32>(index / batch.heads), h = static_cast<i32>(index % batch.heads);
  if (b >= batch.sequences) return;
  const auto reader = [&](i32 sequence) {
    return TablePlanes<Config, Score>::reader(data, context_of(batch, sequence, h, sequence_of(batch, sequence)));
  };
  const auto mine = reader(b);
  if (mine.plane < 0) return;
  PlaneReaders& readers = tables.readers[mine.plane];
  if (b == 0 || reader(b - 1).plane != mine.plane) {
    atomicMax(&readers.first_b_from_end, batch.sequences - b);
    atomicMax(&readers.first_h_from_end, batch.heads - h);
    atomicMax(&readers.end_h, h + 1);
  }
  if (b == batch.sequences - 1 || reader(b + 1).plane != mine.plane) atomicMax(&readers.end_b, b + 1);
  if (mine.row < 0 || mine.column < 0) atomicMax(&readers.wraps, 1);
}

/// Called by a whole warp. Neighbouring blocks read the same queries and keys, or else write the same sectors.
template <class Config, class Score>
MASKL_INLINE TableRun run_of_block(const BackwardArguments& args, const TableArguments& tables,
                                   const typename Score::Data& data) {
  const Batch& batch = args.batch;
  constexpr i32 last_axis = Score::Lookup::rank - 1;
  constexpr bool planes_go_first =
      stores_gradient<Config> && Config::query_axis != last_axis && Config::key_axis != last_axis;
  u32 rest = blockIdx.x;
  const auto take = [&](u32 count) {
    const u32 taken = rest % count;
    rest /= count;
    return static_cast<i32>(taken);
  };
  TableRun run{.wraps = 1};
  if (planes_go_first) run.plane = take(tables.planes);
  run.first_tile = take(tables.runs) * tables.run_tiles;
  const i32 slot = take(tables.rows.slots);
  if (!planes_go_first) run.plane = take(tables.planes);
  run.part = static_cast<i32>(rest);

  i32 sequences, columns;
  if constexpr (stores_gradient<Config>) {
    const PlaneReaders readers = tables.readers[run.plane];
    const auto layout = layout_of(Score::Lookup::table(data));
    run.in_table = TablePlanes<Config, Score>::offset_of(layout, run.plane);
    run.in_gradient = TablePlanes<Config, Score>::offset_of(layout.row_major(), run.plane);
    run.first_row = slot * Config::tile_rows;
    run.first_b = batch.sequences - readers.first_b_from_end;
    run.first_h = batch.heads - readers.first_h_from_end;
    run.heads = max(readers.end_h - run.first_h, 0);
    run.wraps = readers.wraps != 0 ? 4 : 1;
    sequences = max(readers.end_b - run.first_b, 0);
    columns = static_cast<i32>(Score::Lookup::table(data).axes[Config::key_axis].size);
  } else {
    const Piece piece = piece_at(tables.shares_sequences ? 1 : batch.sequences, batch.q, tables.rows, slot);
    const Sequence sequence = run.sequence = sequence_of(batch, piece.b);
    run.first_row = piece.index * Config::tile_rows;
    run.first_b = piece.b;
    run.first_h = run.plane;
    run.heads = tables.shares_heads ? batch.heads : 1;
    sequences = tables.shares_sequences ? batch.sequences : 1;
    const bool is_summed = Config::leaves_aligned_squares && aligns_squares(sequence.q.offset, sequence.kv.offset);
    columns = is_inside(sequence.q, Config::tile_rows, piece.index) && !is_summed ? sequence.kv.len : 0;
  }
  run.end_tile = min(run.first_tile + tables.run_tiles, ceil_div(columns, Config::tile_columns));
  const u32 readers = args.work.items == 0 || is_foreign(args.work.stamp) ? 0 : sequences * run.heads;
  const u32 parts = tables.parts, part = run.part, more = readers % parts;
  run.first_reader = static_cast<i32>(readers / parts * part + min(more, part));
  run.readers = static_cast<i32>(readers / parts + (part < more ? 1 : 0));
  return run;
}

/// Whether backward's plan keeps any of the step's pairs. It also sets is_partial.
template <class Config>
MASKL_INLINE bool is_planned(const Plan& plan, TableStep& step) {
  const u32 keys = plan.grid.rows.size, queries = plan.grid.tile_columns;
  const u32 last_query = min(step.first_query + Config::tile_rows, step.sequence.q.len) - 1;
  const u32 last_key = min(step.first_key + Config::tile_columns, step.sequence.kv.len) - 1;
  bool keeps = false;
#pragma unroll 1
  for (u32 block = max(step.first_query, 0) / queries; block <= last_query / queries; ++block) {
    const Keepers keepers(plan, step.b, step.h, block);
#pragma unroll 1
    for (i32 tile = max(step.first_key, 0) / keys; tile <= static_cast<i32>(last_key / keys); ++tile) {
      keeps |= keepers.keeps(tile);
      if (!keepers.keeps(tile) || keepers.drops(tile)) step.is_partial = 1;
    }
  }
  return keeps;
}

/// Returns whether this reader of a tile, in this way to wrap, makes a step.
template <class Config, class Mask, class Score>
MASKL_INLINE bool find_step(const BackwardArguments& args, const typename Score::Data& data, const TableRun& run,
                            i32 tile, u32 candidate, TableStep& step) {
  const u32 wrap = run.wraps > 1 ? candidate % 4 : 0;
  const u32 reader = run.first_reader + (run.wraps > 1 ? candidate / 4 : candidate);
  step = {.b = run.first_b + static_cast<i32>(reader / run.heads),
          .h = run.first_h + static_cast<i32>(reader % run.heads),
          .tile = tile};
  step.kv_head =
      static_cast<i32>(static_cast<u32>(step.h) / (static_cast<u32>(args.batch.heads) / args.batch.kv_heads));
  step.sequence = sequence_of(args.batch, step.b);
  i64 first_query = run.first_row, first_key = step.tile * Config::tile_columns;
  if constexpr (stores_gradient<Config>) {
    const auto first = TablePlanes<Config, Score>::reader(data, context_of(args.batch, step.b, step.h, step.sequence));
    if (first.plane != run.plane) return false;
    const auto& table = Score::Lookup::table(data);
    first_query -= first.row + (wrap % 2 != 0 ? table.axes[Config::query_axis].size : 0);
    first_key -= first.column + (wrap / 2 != 0 ? table.axes[Config::key_axis].size : 0);
  }
  const auto overlaps = [](i64 first, i32 size, i32 len) { return first + size > 0 && first < len && len > 0; };
  if (!overlaps(first_query, Config::tile_rows, step.sequence.q.len) ||
      !overlaps(first_key, Config::tile_columns, step.sequence.kv.len))
    return false;
  step.first_query = static_cast<i32>(first_query);
  step.first_key = static_cast<i32>(first_key);
  return Mask::keeps_all || is_planned<Config>(args.plan, step);
}

}  // namespace maskl::device
