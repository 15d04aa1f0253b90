// The linear passes before and after the backward kernel.
#pragma once

#include "hopper/backward/storage.cuh"
#include "pair_bits.cuh"

namespace maskl::device {

/// The block of queries that this thread block works on. Neighbours take the heads of the same tokens.
struct QueryBlock {
  Corner at;
  i32 rows;  ///< That exist, or more; not positive for an unused slot.
  i64 number;

  MASKL_INLINE explicit QueryBlock(const BackwardArguments& args) {
    const Batch& batch = args.batch;
    const i32 head = static_cast<i32>(blockIdx.x) % batch.heads;
    const i32 slot = static_cast<i32>(blockIdx.x) / batch.heads;
    const Piece piece = piece_at(batch.sequences, batch.q, args.query_blocks, slot);
    const Extent queries = sequence_of(batch, piece.b).q;
    const i32 first = piece.index * args.query_blocks.size;
    at = corner_of(batch.q, queries, piece.b, head, first);
    rows = first >= 0 ? queries.len - first : 0;
    number = static_cast<i64>(head) * args.query_blocks.slots + slot;
  }
};

template <class Element>
MASKL_INLINE float dot(uint4 a, uint4 b) {
  const auto of_pairs = [](u32 x, u32 y, float sum) {
    return fmaf(unpack<Element>(x).x, unpack<Element>(y).x, fmaf(unpack<Element>(x).y, unpack<Element>(y).y, sum));
  };
  return of_pairs(a.x, b.x, of_pairs(a.y, b.y, of_pairs(a.z, b.z, of_pairs(a.w, b.w, 0))));
}

/// Writes a block's statistics, and clears its sums.
template <class Config, class Score>
MASKL_INLINE void statistics_kernel(const BackwardArguments& args) {
  using Element = typename Config::Element;
  constexpr i32 queries = step_elements / Config::head_dim;
  constexpr i32 row_chunks = Config::head_dim * sizeof(Element) / chunk_bytes;
  constexpr i32 rounds = queries * row_chunks / backward_pass_threads;
  const QueryBlock block(args);
  if (block.rows <= 0) return;
  const Corner& at = block.at;
  const i32 chunk = static_cast<i32>(threadIdx.x) % row_chunks;
  const auto row_in = [](i32 round) {
    return (round * backward_pass_threads + static_cast<i32>(threadIdx.x)) / row_chunks;
  };

  float deltas[rounds];
#pragma unroll
  for (i32 round = 0; round < rounds; ++round) {
    const auto load = [&](const Strided& tensor) {
      const i32 row = at.row + min(row_in(round), block.rows - 1);
      return __ldg(reinterpret_cast<const uint4*>(row_of<Element>(tensor, at.outer, at.head, row)) + chunk);
    };
    deltas[round] = dot<Element>(load(args.results.out), load(args.d_out_rows));
  }
  float4* sums = reinterpret_cast<float4*>(args.dq_sums + block.number * step_elements);
#pragma unroll
  for (i32 i = 0; i < step_elements / 4; i += backward_pass_threads) sums[i + threadIdx.x] = float4{};

  // Lane i of those that share a row finishes the row of round i.
  float delta = 0;
#pragma unroll
  for (i32 round = 0; round < rounds; ++round) {
#pragma unroll
    for (i32 step = 1; step < row_chunks; step *= 2) deltas[round] += __shfl_xor_sync(all_lanes, deltas[round], step);
    if (chunk == round) delta = deltas[round];
  }
  if (chunk >= rounds) return;
  const i32 row = row_in(chunk);
  const float lse = row < block.rows ? *row_of<float>(args.results.lse, at.outer, at.head, at.row + row) : -infinity();
  const bool has_weight = lse != -infinity();
  if (has_weight && args.d_lse.data != nullptr) delta -= *row_of<float>(args.d_lse, at.outer, at.head, at.row + row);
  float* statistics = args.statistics + block.number * 2 * queries;
  statistics[row] = has_weight ? -lse * (Score::is_identity ? log2_e : 1) : -infinity();
  statistics[queries + row] = has_weight ? delta : 0;
}

/// Turns a block's sums into dQ. Four neighbouring lanes of the backward kernel held 8 dims of two rows.
template <class Config>
MASKL_INLINE void finish_dq_kernel(const BackwardArguments& args) {
  using Element = typename Config::Element;
  const QueryBlock block(args);
  if (block.rows <= 0) return;
  const float4* sums = reinterpret_cast<const float4*>(args.dq_sums + block.number * step_elements);
#pragma unroll
  for (i32 base = 0; base < backward_warps * 8 * dq_groups; base += backward_pass_threads) {
    const i32 task = base + static_cast<i32>(threadIdx.x);
    const i32 group = task % dq_groups;
    const i32 quad = task / dq_groups % 8;
    const i32 warp = task / dq_groups / 8;
    const float4* held = sums + (warp * dq_groups + group) * warp_size + 4 * quad;
    const float4 a = __ldg(held), b = __ldg(held + 1), c = __ldg(held + 2), d = __ldg(held + 3);

    constexpr bool splits_dims = Config::head_dim > slab_columns;
    const i32 row = (splits_dims ? warp % warpgroup_warps : warp) * warp_rows + quad;
    const i32 chunk = (splits_dims ? warp / warpgroup_warps * slab_chunks : 0) + group;
    const auto scaled = [&](float low, float high) { return pack<Element>(low * args.scale, high * args.scale); };
    const auto store = [&](i32 to, uint4 values) {
      if (to >= block.rows) return;
      reinterpret_cast<uint4*>(row_of<Element>(args.dq, block.at.outer, block.at.head, block.at.row + to))[chunk] =
          values;
    };
    store(row, {scaled(a.x, a.y), scaled(b.x, b.y), scaled(c.x, c.y), scaled(d.x, d.y)});
    store(row + 8, {scaled(a.z, a.w), scaled(b.z, b.w), scaled(c.z, c.w), scaled(d.z, d.w)});
  }
}

/// One block for each head, which always sums in the same order.
template <class Config>
MASKL_INLINE void sink_gradients_kernel(const BackwardArguments& args) {
  const Batch& batch = args.batch;
  const i32 h = static_cast<i32>(blockIdx.x);
  constexpr i32 size = step_elements / Config::head_dim;
  const float sink = value_for(args.results.sinks, h);
  float sum = 0;
  for (i32 b = 0; b < batch.sequences && sink != -infinity(); ++b) {
    const Extent queries = sequence_of(batch, b).q;
    for (i32 row = static_cast<i32>(threadIdx.x); row < queries.len; row += full_block_threads) {
      const Corner at = corner_of(batch.q, queries, b, h, row);
      const float delta = args.statistics[(query_block<size>(args, b, h, queries, row) * 2 + 1) * size + row % size];
      sum -= __expf(sink - *row_of<float>(args.results.lse, at.outer, h, at.row)) * delta;
    }
  }
  __shared__ float of_warps[warp_size];
  sum = warp_sum(sum);
  if (lane_index() == 0) of_warps[threadIdx.x / warp_size] = sum;
  __syncthreads();
  sum = warp_sum(of_warps[lane_index()]);
  if (threadIdx.x == 0) args.d_sinks[h] = sum;
}

/// A warp for each token zeroes its gradients if it belongs to no sequence, or nothing runs. Blocks with y = 1 take the
/// keys.
template <class Config>
MASKL_INLINE void clear_unused_kernel(const BackwardArguments& args) {
  const Batch& batch = args.batch;
  const bool of_keys = blockIdx.y == 1;
  const Axis& axis = of_keys ? batch.kv : batch.q;
  const bool is_packed = axis.starts != nullptr;
  const i64 token = static_cast<i64>(blockIdx.x) * (backward_pass_threads / warp_size) + warp_index();
  const i32 rows = of_keys ? args.key_rows : args.query_rows;
  if (token >= static_cast<i64>(is_packed ? 1 : batch.sequences) * rows) return;
  const i32 row = static_cast<i32>(token % rows);
  const i32 b = is_packed ? last_reached(batch.sequences, [&](i32 other) { return start_of(axis, other) <= row; })
                          : static_cast<i32>(token / rows);
  const Extent extent = args.work.items > 0 ? extent_of(axis, b, 0) : Extent{};
  if (row >= extent.start && row < extent.start + extent.len) return;

  constexpr i32 row_chunks = Config::head_dim * sizeof(typename Config::Element) / chunk_bytes;
  const auto clear = [&](const Strided& tensor, i32 heads) {
    for (i32 i = lane_index(); i < heads * row_chunks; i += warp_size) {
      reinterpret_cast<uint4*>(
          row_of<typename Config::Element>(tensor, is_packed ? 0 : b, i / row_chunks, row))[i % row_chunks] = uint4{};
    }
  };
  clear(of_keys ? args.dk : args.dq, of_keys ? batch.kv_heads : batch.heads);
  if (of_keys) clear(args.dv, batch.kv_heads);
}

}  // namespace maskl::device
