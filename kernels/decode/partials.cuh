// Partial results of decoding: their arithmetic, where they lie, and how a block sums those of its warps.
#pragma once

#include "decode/work.cuh"

namespace maskl::device {

/// Four columns of a row's values, weighted relative to the logit `weight.top`.
struct Partial {
  PartialWeight weight{-infinity(), 0};
  float4 values{};

  /// What makes it relative to a logit that is no smaller.
  MASKL_INLINE float factor_for(float top) const {
    return weight.top == top ? 1 : fast_exp2((weight.top - top) * log2_e);
  }

  MASKL_INLINE void raise_to(float top) {
    const float factor = factor_for(top);
    weight = {top, weight.total * factor};
    values = {values.x * factor, values.y * factor, values.z * factor, values.w * factor};
  }

  template <i32 count>
  MASKL_INLINE void add(const Partial (&others)[count]) {
    float top = weight.top;
#pragma unroll
    for (const Partial& other : others) top = fmaxf(top, other.weight.top);
    raise_to(top);
#pragma unroll
    for (const Partial& other : others) {
      const float factor = other.factor_for(top);
      weight.total += other.weight.total * factor;
      values = {values.x + other.values.x * factor, values.y + other.values.y * factor,
                values.z + other.values.z * factor, values.w + other.values.w * factor};
    }
  }

  /// Adds those of the lanes that lie a multiple of `distance` away.
  MASKL_INLINE void add_lanes(i32 distance) {
    float top = weight.top;
#pragma unroll 1
    for (i32 step = distance; step < warp_size; step *= 2) top = fmaxf(top, __shfl_xor_sync(all_lanes, top, step));
    raise_to(top);
#pragma unroll 1
    for (i32 step = distance; step < warp_size; step *= 2) {
      const auto sum = [&](float mine) { return mine + __shfl_xor_sync(all_lanes, mine, step); };
      weight.total = sum(weight.total);
      values = {sum(values.x), sum(values.y), sum(values.z), sum(values.w)};
    }
  }
};

/// Where a sequence's partial results lie, for one key head. A row has one for each segment. They fill the room of
/// those segments row by row, so that the ones to combine lie together.
struct PartialPlaces {
  i64 first;
  i32 per_row;
  i32 first_part;  ///< Of those that hold the sequence's tiles.
};

MASKL_INLINE PartialPlaces partial_places(const DecodeArguments& args, i32 b, i32 kv_head, i32 rows) {
  const Split split = split_of(args, b);
  const i32 begin = args.list.tiles_before[b];
  const i32 end = args.list.tiles_before[b + 1];
  const i32 first_part = split.part_of_tile(begin);
  const i32 per_row = begin == end ? 0 : split.part_of_tile(end - 1) + 1 - first_part;
  const i64 room = static_cast<i64>(split.first_segment + first_part) * args.batch.kv_heads * args.partials_per_segment;
  return {room + static_cast<i64>(kv_head) * rows * per_row, per_row, first_part};
}

/// In shared memory, what one warp has found for one row. Its size puts four rows' pairs in different banks.
template <i32 columns>
struct alignas(16) SliceResult {
  float values[columns];
  PartialWeight weight;
  float unused[6];
};

/// The block sums the slices of `rows` rows, which follow each other. Row r is partial result `first + r * stride`.
template <class Config, i32 columns>
MASKL_INLINE void store_sums_of_slices(const DecodeArguments& args, const SliceResult<columns>* results, i32 rows,
                                       i32 slices, i64 first, i32 stride) {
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
    const i64 partial = first + row * stride;
    const i32 value_column = first_value_column<Config>() + column;
    if (value_column == 0) args.partial_weights[partial] = sum.weight;
    *reinterpret_cast<float4*>(args.partial_values + partial * Config::value_dim + value_column) = sum.values;
  }
}

}  // namespace maskl::device
