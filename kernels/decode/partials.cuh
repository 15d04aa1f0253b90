// Partial results of decoding: where they lie, and how a block sums those of its warps.
#pragma once

#include "attention/partials.cuh"
#include "decode/work.cuh"

namespace maskl::device {

/// Where a sequence's partial results lie, for one key head. A row has one for each segment, unless there is only one,
/// whose block finishes the row. A part holds at most two segments of sequences that are split, so each part has room
/// for two. A sequence fills that room row by row, so that the results to combine lie together.
struct PartialPlaces {
  i64 first;
  i32 per_row;
  i32 first_part;  ///< Of those that hold the sequence's tiles.
};

MASKL_INLINE PartialPlaces partial_places(const DecodeArguments& args, i32 b, i32 kv_head, i32 rows) {
  const Split split = split_of(args);
  const i32 begin = args.list.tiles_before[b];
  const i32 end = args.list.tiles_before[b + 1];
  const i32 first_part = split.part_of_tile(begin);
  const i32 per_row = begin == end ? 0 : split.part_of_tile(end - 1) + 1 - first_part;
  const i64 room = static_cast<i64>(2 * first_part) * args.batch.kv_heads * args.partials_per_segment;
  return {room + static_cast<i64>(kv_head) * rows * per_row, per_row, first_part};
}

/// In shared memory, what one warp has found for one row. Its size puts four rows' pairs in different banks.
template <i32 columns>
struct alignas(16) SliceResult {
  float values[columns];
  PartialWeight weight;
  float unused[6];
};

/// The block sums the slices of `rows` rows, which follow each other, and calls take(row, column, sum).
template <class Config, i32 columns, class Take>
MASKL_INLINE void sum_slices(const SliceResult<columns>* results, i32 rows, i32 slices, Take take) {
#pragma unroll 1
  for (u32 i = 4 * threadIdx.x; i < rows * columns; i += 4 * Config::warps * warp_size) {
    const u32 row = i / columns;
    const u32 column = i % columns;
    if (column >= used_value_columns<Config>()) continue;
    Partial parts[Config::warps];
#pragma unroll
    for (i32 slice = 0; slice < Config::warps; ++slice) {
      const SliceResult<columns>& result = results[slice * rows + row];
      if (slice < slices) parts[slice] = {result.weight, *reinterpret_cast<const float4*>(&result.values[column])};
    }
    Partial sum;
    sum.add(parts);
    take(static_cast<i32>(row), static_cast<i32>(first_value_column<Config>() + column), sum);
  }
}

}  // namespace maskl::device
