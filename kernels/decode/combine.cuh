// Turns the partial results of the decoding kernel into outputs. Nothing runs beside it, so all of its latency shows:
// a warp has all of its loads in flight at once, and waits for no other warp.
#pragma once

#include "attention/softmax.cuh"
#include "decode/partials.cuh"

namespace maskl::device {

/// A warp takes one sequence and head, and the columns that blockIdx.y picks. Its groups of `row_lanes` lanes share out
/// the partial results, always in the same way.
template <class Config>
MASKL_INLINE void combine_kernel(const DecodeArguments& args) {
  const Batch& batch = args.batch;
  const i32 row_lanes = args.row_lanes;
  const u32 head_of_batch = blockIdx.x * combining_warps + warp_index();
  const i32 b = static_cast<i32>(head_of_batch / batch.heads);
  const i32 h = static_cast<i32>(head_of_batch % batch.heads);
  if (b >= batch.sequences) return;
  const Sequence sequence = sequence_of(batch, b);
  const DecodeRows<Config::warps> rows(batch, sequence);
  const i32 kv_head = h / rows.group;
  const i32 column = 4 * (static_cast<i32>(blockIdx.y) * row_lanes + lane_index() % row_lanes);
  const i32 groups = warp_size / row_lanes;
  const i32 group = lane_index() / row_lanes;
  const PartialPlaces places = partial_places(args, b, kv_head, rows.count);
  const i32 partials = column < Config::value_dim ? places.per_row : 0;
  const Corner at = corner_of(batch.q, sequence.q, b, h, 0);
  const float sink = value_for(args.results.sinks, h);
  const float v_scale = value_for(args.v_scale, kv_head) * args.dropout.kept_scale;
  wait_for_previous_kernel();
  if (sequence.q.len > max_decode_queries) return;

#pragma unroll 1
  for (i32 query = 0; query < sequence.q.len; ++query) {
    const i64 first = places.first + static_cast<i64>(query * rows.group + h % rows.group) * places.per_row + group;
    const PartialWeight* weights = args.partial_weights + first;
    const float* values = args.partial_values + first * Config::value_dim + column;
    Partial sum;
#pragma unroll 1
    for (i32 i = group; i < partials;) {
      Partial loaded[partials_in_flight];
#pragma unroll
      for (Partial& each : loaded) {
        if (i < partials) each = {*weights, *reinterpret_cast<const float4*>(values)};
        i += groups;
        weights += groups;
        values += groups * Config::value_dim;
      }
      sum.add(loaded);
    }
    sum.add_lanes(row_lanes);
    if (group != 0 || column >= Config::value_dim) continue;

    const RowResult result = finish_row(sum.weight.top, sum.weight.total, sink);
    const float factor = result.factor * v_scale;
    auto* out = row_of<typename Config::Element>(args.results.out, at, query) + column;
    store_two(out, {sum.values.x * factor, sum.values.y * factor});
    store_two(out + 2, {sum.values.z * factor, sum.values.w * factor});
    if (args.results.lse.data != nullptr && column == 0) *row_of<float>(args.results.lse, at, query) = result.lse;
  }
}

}  // namespace maskl::device
