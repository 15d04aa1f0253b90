// The linear passes before and after backward over lists.
#pragma once

#include "attention/backward/residues.cuh"
#include "gather/backward/pairs.cuh"

namespace maskl::device {

template <class Config>
struct InListTiles : Config {
  static constexpr i32 tile_columns = list_tile_keys;
};

/// A warp sums the weights of one row, straight from device memory. See attention/backward/residues.cuh.
template <class Config, class Lists, class Score>
MASKL_INLINE float sum_of_weights(const ListBackwardArguments& args, const typename Lists::Data& mask,
                                  const typename Score::Data& score, i32 id, i32 row, float shift) {
  using Element = typename Config::Element;
  const Segment segment{args.plan.lists[id], id, row, row + 1};
  const ListRow place = ListRow::at(args.plan, segment.list, row);
  const auto* query = reinterpret_cast<const uint4*>(row_of<Element>(args.q, place.corner(args.plan, segment.list), 0));
  const Context c = context_of(args.plan.batch, segment.list.b, place.head, segment.list.sequence);
  const i32 q = c.sequence.q.offset + place.query;
  const auto head = Score::head(score, c);
  float sum = 0;
#pragma unroll 1
  for (i32 chunk = 0; chunk < list_backward_warps; ++chunk) {
    KeyFinder<InListTiles<Config>, Lists> finder(args, mask, segment, chunk);
#pragma unroll 1
    for (i32 step = steps_in(segment.list, list_tile_keys); step > 0; --step) {
      const FoundKeys<Element> key = finder.next();
      if (lane_index() < chunk_keys && key.mine != nullptr) {
        float product = 0;
        for (i32 i = 0; i < chunks_in<Element>(Config::head_dim); ++i) {
          product = add_dot<Element>(query[i], reinterpret_cast<const uint4*>(key.mine)[i], product);
        }
        const auto derived =
            Score::derive(score, c, head, Score::query(score, c, head, q), Score::key(score, c, head, key.position),
                          key.position - q, product * args.scale);
        sum += fast_exp2((derived.value + shift) * log2_e);
      }
      __syncwarp();
    }
  }
  return warp_sum(sum);
}

/// Eight lanes for each row of each list.
template <class Config, class Lists, class Score>
MASKL_INLINE void row_statistics_kernel(const ListBackwardArguments& args, const typename Lists::Data& mask,
                                        const typename Score::Data& score) {
  using Element = typename Config::Element;
  const ListPlan& plan = args.plan;
  const u32 list_rows = plan.heads * plan.queries.size;
  const u32 number = blockIdx.x * (backward_pass_threads / lanes_per_row) + threadIdx.x / lanes_per_row;
  const i32 id = static_cast<i32>(number / list_rows), row = static_cast<i32>(number % list_rows);
  const KeyList list = plan.lists[min(id, plan.count - 1)];
  const bool exists = id < plan.count && row < list.queries * plan.heads;
  const ListRow place = ListRow::at(plan, list, row);
  const Corner at = place.corner(plan, list);
  const i32 lane = lane_index() % lanes_per_row;

  float delta = 0;
#pragma unroll
  for (i32 first = 0; first < chunks_in<Element>(Config::value_dim); first += lanes_per_row) {
    const auto load = [&](const Strided& tensor) {
      return __ldg(reinterpret_cast<const uint4*>(row_of<Element>(tensor, at, 0)) + first + lane);
    };
    if (exists && first + lane < chunks_in<Element>(Config::value_dim)) {
      delta = add_dot<Element>(load(args.results.out), load(args.d_out), delta);
    }
  }
#pragma unroll
  for (i32 step = 1; step < lanes_per_row; step *= 2) delta += __shfl_xor_sync(all_lanes, delta, step);
  const float lse = exists ? *row_of<float>(args.results.lse, at, 0) : -infinity();
  const bool has_weight = lse != -infinity();
  const float sink = has_weight ? value_for(args.results.sinks, place.head) : -infinity();
  if (has_weight && args.d_lse.data != nullptr) delta -= *row_of<float>(args.d_lse, at, 0);

  float residue = 0;
  if constexpr (!Score::is_identity) {
    for (u32 left = __ballot_sync(all_lanes, lane == 0 && is_coarse<Element>(lse)); left != 0; left &= left - 1) {
      const i32 owner = __ffs(static_cast<i32>(left)) - 1;
      const auto owners = [&](auto value) { return __shfl_sync(all_lanes, value, owner); };
      const float sum = sum_of_weights<Config, Lists, Score>(args, mask, score, owners(id), owners(row), owners(-lse));
      const float found = -fast_log2(sum + __expf(sink - lse));
      if (lane_index() == owner && fabsf(found) <= fabsf(lse) * 0x1p-21F) residue = found;
    }
  }
  if (!exists || lane != 0) return;
  const i32 index = index_in(args.dq, at);
  args.statistics[index] = {has_weight ? -lse * (Score::is_identity ? log2_e : 1) : -infinity(),
                            has_weight ? delta : 0,
                            residue,
                            index + 1,
                            place.head,
                            list.sequence.q.offset + place.query,
                            sink != -infinity() ? -__expf(sink - lse + residue * ln_2) * delta : 0};
}

/// A full block for each head, which adds in a fixed order.
template <class Config>
MASKL_INLINE void sum_sinks_kernel(const SinkSumsArguments& args) {
  __shared__ float warp_sums[warp_size];
  float sum = 0;
  for (i32 token = threadIdx.x; token < args.tokens; token += full_block_threads) {
    sum += args.statistics[token * gridDim.x + blockIdx.x].d_sink;
  }
  sum = warp_sum(sum);
  if (lane_index() == 0) warp_sums[threadIdx.x / warp_size] = sum;
  __syncthreads();
  sum = warp_sum(warp_sums[lane_index()]);
  if (threadIdx.x == 0) args.d_sinks[blockIdx.x] = sum;
}

/// Turns sums into a gradient. Rows that no sequence uses were never added to. A thread takes 16 columns.
template <class Config>
MASKL_INLINE void finish_sums_kernel(const FinishSumsArguments& args) {
  using Element = typename Config::Element;
  const u32 groups = ceil_div(args.dim, product_depth);
  const u64 task = u64{blockIdx.x} * backward_pass_threads + threadIdx.x;
  const u64 token = task / (groups * args.sums.heads);
  const u32 in_token = static_cast<u32>(task - token * (groups * args.sums.heads));
  const Corner at{static_cast<i32>(in_token % groups) * product_depth, static_cast<i32>(token % args.rows),
                  static_cast<i32>(in_token / groups), static_cast<i32>(token / args.rows)};
  if (token >= args.outers * args.rows) return;
  const i32 index = index_in(args.sums, at);
  const i64 first = i64{index} * groups * product_depth + at.column;
  struct alignas(chunk_bytes) Eight {
    Element at[8];
  } halves[2];
#pragma unroll
  for (i32 i = 0; i < 4; ++i) {
    const float4 four = at.row < args.sums.rows ? sums_of_lane<Config>(args.sums, index, first, i) : float4{};
    store_two(&halves[0].at[2 * i], {four.x * args.factor, four.y * args.factor});
    store_two(&halves[1].at[2 * i], {four.z * args.factor, four.w * args.factor});
  }
  Eight* to = reinterpret_cast<Eight*>(row_of<Element>(args.tensor, at, 0));
  to[0] = halves[0];
  if (at.column + 8 < args.dim) to[1] = halves[1];
}

}  // namespace maskl::device
