// Split-KV's partial results: attention over some of a row's keys, and how they add up to the row's output.
#pragma once

#include "abi/forward.h"
#include "attention/softmax.cuh"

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

template <class Config>
MASKL_INLINE Partial load_partial(const Partials& partials, i64 index, i32 column) {
  const float* values = partials.values + index * Config::value_dim + column;
  return {partials.weights[index], *reinterpret_cast<const float4*>(values)};
}

/// Where a row's partial results lie.
struct PartialRow {
  i64 first;
  i32 stride;
  i32 count;
};

/// The lanes that lie a multiple of `distance` apart ask for the same columns, share out the partial results, always in
/// the same way, and all get their sum. All of a lane's loads are in flight at once, since nothing hides their latency.
template <class Config>
MASKL_INLINE Partial sum_of_partials(const Partials& partials, PartialRow row, i32 column, i32 distance) {
  const i32 sharers = warp_size / distance;
  Partial sum;
#pragma unroll 1
  for (i32 i = lane_index() / distance; i < row.count;) {
    Partial loaded[partials_in_flight];
#pragma unroll
    for (Partial& each : loaded) {
      if (i < row.count) each = load_partial<Config>(partials, row.first + i * row.stride, column);
      i += sharers;
    }
    sum.add(loaded);
  }
  sum.add_lanes(distance);
  return sum;
}

/// What a head's sums are finished with. It reads memory, so it is best made before they are waited for.
struct HeadEpilogue {
  float sink;
  float v_scale;

  MASKL_INLINE HeadEpilogue(const ForwardOperands& args, i32 b, i32 head, i32 kv_head)
      : sink(value_for(args.results.sinks, head)),
        v_scale(value_for(args.v_scale, b, kv_head) * args.dropout.kept_scale) {}

  /// `sum` is over all the keys of the row at `at`.
  template <class Element>
  MASKL_INLINE void store(const Results& results, Corner at, const Partial& sum) const {
    const RowResult result = finish_row(sum.weight.top, sum.weight.total, sink);
    const float factor = result.factor * v_scale;
    Element* out = row_of<Element>(results.out, at, 0);
    store_two(out, {sum.values.x * factor, sum.values.y * factor});
    store_two(out + 2, {sum.values.z * factor, sum.values.w * factor});
    if (results.lse.data != nullptr && at.column == 0) *row_of<float>(results.lse, at, 0) = result.lse;
  }
};

}  // namespace maskl::device
