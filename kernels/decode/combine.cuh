// Turns the partial results of the decoding kernel into outputs.
#pragma once

#include "decode/work.cuh"
#include "softmax.cuh"

namespace maskl::device {

/// A lane's share of a row's values, weighted relative to the logit `top`: every 32nd pair of dims.
template <i32 dim>
struct Partial {
  static constexpr i32 count = round_up(dim / 2, warp_size) / warp_size;
  PartialWeight weight{-infinity(), 0};
  float2 values[count] = {};

  static MASKL_INLINE i32 pair_of(i32 i) { return i * warp_size + lane_index(); }
  static MASKL_INLINE bool holds(i32 i) { return pair_of(i) < dim / 2; }

  MASKL_INLINE void add(PartialWeight other, const float2* row) {
    const float top = fmaxf(weight.top, other.top);
    const float mine = weight.top == top ? 1 : __expf(weight.top - top);
    const float theirs = other.top == top ? 1 : __expf(other.top - top);
    weight = {top, weight.total * mine + other.total * theirs};
#pragma unroll
    for (i32 i = 0; i < count; ++i) {
      const float2 added = holds(i) ? row[pair_of(i)] : float2{};
      values[i] = {values[i].x * mine + added.x * theirs, values[i].y * mine + added.y * theirs};
    }
  }
};

/// One block for each sequence and head. Its warps share out a row's partial results, always in the same way.
template <class Config>
MASKL_INLINE void combine_kernel(const DecodeArguments& args) {
  using Sum = Partial<Config::value_dim>;
  __shared__ PartialWeight weights[most_combining_warps];
  __shared__ float2 values[most_combining_warps][Sum::count * warp_size];

  const Batch& batch = args.batch;
  const i32 b = static_cast<i32>(blockIdx.x) / batch.heads;
  const i32 h = static_cast<i32>(blockIdx.x) % batch.heads;
  const i32 begin = args.list.tiles_before[b];
  const i32 end = args.list.tiles_before[b + 1];
  const Split split = split_of(args, b);
  const Sequence sequence = sequence_of(batch, b);
  const DecodeRows<Config::warps> rows(batch, sequence);
  const i32 kv_head = h / rows.group;
  const i32 first_part = (begin - split.origin) / split.tiles_per_part;
  const i32 partials =
      begin == end ? 0 : (ceil_div(end - split.origin, split.tiles_per_part) - first_part) * rows.slices;
  const Corner at = corner_of(batch.q, sequence.q, b, h, 0);
  const i32 warp = warp_index();
  const i32 warps = static_cast<i32>(blockDim.x) / warp_size;
  const float sink = value_for(args.results.sinks, h);
  const float v_scale = value_for(args.v_scale, kv_head) * args.dropout.kept_scale;
  wait_for_previous_kernel();
  if (sequence.q.len > max_decode_queries) return;

  for (i32 query = 0; query < sequence.q.len; ++query) {
    Sum sum;
#pragma unroll 4
    for (i32 i = warp; i < partials; i += warps) {
      const i64 partial = rows.partial(args, split.first_segment + first_part + i / rows.slices, kv_head,
                                       i % rows.slices, query * rows.group + h % rows.group);
      sum.add(args.partial_weights[partial],
              reinterpret_cast<const float2*>(args.partial_values + partial * Config::value_dim));
    }
    __syncthreads();
    if (lane_index() == 0) weights[warp] = sum.weight;

#pragma unroll
    for (i32 i = 0; i < Sum::count; ++i) values[warp][Sum::pair_of(i)] = sum.values[i];
    __syncthreads();
    if (warp != 0) continue;
    for (i32 other = 1; other < warps; ++other) sum.add(weights[other], values[other]);

    const RowResult result = finish_row(sum.weight.top, sum.weight.total, sink);
    const float factor = result.factor * v_scale;
    auto* out = row_of<typename Config::Element>(args.results.out, at, query);
#pragma unroll
    for (i32 i = 0; i < Sum::count; ++i) {
      if (Sum::holds(i)) store_two(out + 2 * Sum::pair_of(i), {sum.values[i].x * factor, sum.values[i].y * factor});
    }
    if (args.results.lse.data != nullptr && lane_index() == 0) *row_of<float>(args.results.lse, at, query) = result.lse;
  }
}

}  // namespace maskl::device
