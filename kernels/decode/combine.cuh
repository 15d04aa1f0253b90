// Turns the partial results of the decoding kernel into outputs.
#pragma once

#include "decode/work.cuh"
#include "softmax.cuh"

namespace maskl::device {

/// A lane's share of a row's values, weighted relative to the logit `top`.
template <i32 head_dim>
struct Partial {
  static constexpr i32 count = head_dim / warp_size;
  struct alignas(4 * count) Values {
    float at[count];
  };
  PartialWeight weight{-infinity(), 0};
  Values values{};

  MASKL_INLINE void add(PartialWeight other, const Values& others) {
    const float top = fmaxf(weight.top, other.top);
    const float mine = weight.top == top ? 1 : __expf(weight.top - top);
    const float theirs = other.top == top ? 1 : __expf(other.top - top);
    weight = {top, weight.total * mine + other.total * theirs};
#pragma unroll
    for (i32 i = 0; i < count; ++i) values.at[i] = values.at[i] * mine + others.at[i] * theirs;
  }
};

/// One block for each sequence and head. Its warps share out a row's partial results, always in the same way.
template <class Config>
MASKL_INLINE void combine_kernel(const DecodeArguments& args) {
  using Sum = Partial<Config::head_dim>;
  __shared__ PartialWeight weights[most_combining_warps];
  __shared__ typename Sum::Values values[most_combining_warps][warp_size];

  const Batch& batch = args.batch;
  const i32 b = static_cast<i32>(blockIdx.x) / batch.heads;
  const i32 h = static_cast<i32>(blockIdx.x) % batch.heads;
  const i32 begin = args.list.tiles_before[b];
  const i32 end = args.list.tiles_before[b + 1];
  const Split split = split_of(args, b);
  const Sequence sequence = sequence_of(batch, b);
  const DecodeRows rows(batch, sequence);
  const i32 kv_head = h / rows.group;
  const i32 first_part = (begin - split.origin) / split.tiles_per_part;
  const i32 partials =
      begin == end ? 0 : (ceil_div(end - split.origin, split.tiles_per_part) - first_part) * rows.slices;
  const i32 outer = batch.q.starts != nullptr ? 0 : b;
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
              reinterpret_cast<const typename Sum::Values*>(args.partial_values)[partial * warp_size + lane_index()]);
    }
    __syncthreads();
    if (lane_index() == 0) weights[warp] = sum.weight;
    values[warp][lane_index()] = sum.values;
    __syncthreads();
    if (warp != 0) continue;
    for (i32 other = 1; other < warps; ++other) sum.add(weights[other], values[other][lane_index()]);

    const RowResult result = finish_row(sum.weight.top, sum.weight.total, sink);
    const float factor = result.factor * v_scale;
    const i32 row = sequence.q.start + query;
    u32* out = reinterpret_cast<u32*>(row_of<typename Config::Element>(args.results.out, outer, h, row));
#pragma unroll
    for (i32 i = 0; i < Sum::count; i += 2) {
      out[(lane_index() * Sum::count + i) / 2] =
          pack<typename Config::Element>(sum.values.at[i] * factor, sum.values.at[i + 1] * factor);
    }
    if (args.results.lse.data != nullptr && lane_index() == 0)
      *row_of<float>(args.results.lse, outer, h, row) = result.lse;
  }
}

}  // namespace maskl::device
