// The linear passes before and after the backward kernel.
#pragma once

#include "attention/backward/dq_sums.cuh"
#include "attention/backward/items.cuh"
#include "attention/backward/turns.cuh"
#include "ptx/shared_memory.cuh"

namespace maskl::device {

/// A warp's share of a block of queries. Neighbours take the heads of the same tokens.
struct PassShare {
  i32 block;
  i32 warp;  ///< Among those that share it.

  MASKL_INLINE PassShare(const BackwardArguments& args, u32 thread_block) {
    const u32 task = thread_block * (backward_pass_threads / warp_size) + warp_index();
    block = static_cast<i32>(task >> highest_bit(args.pass_warps));
    warp = static_cast<i32>(task) & (args.pass_warps - 1);
  }
  MASKL_INLINE bool exists(const BackwardArguments& args) const {
    return block < args.batch.heads * args.query_blocks.slots;
  }
  MASKL_INLINE QueryBlock open(const BackwardArguments& args) const {
    return {args, block % args.batch.heads, block / args.batch.heads};
  }
  MASKL_INLINE i32 thread() const { return warp * warp_size + lane_index(); }
};

/// Counts the key tiles that keep a block, and clears what none of them will write.
template <class Config>
MASKL_INLINE void prepare_dq(const BackwardArguments& args, const QueryBlock& block, PassShare share,
                             bool allows_turns) {
  using Element = typename Config::Element;
  const i32 keys = block.sequence.kv.len;
  const Keepers::Count count = Keepers(args.plan, block.b, block.head, block.index)
                                   .count(keys > 0 ? ceil_div(keys, args.plan.grid.rows.size) : 0);
  const bool has_passes = count.keepers > (allows_turns ? args.most_keepers_by_turns : 0);
  if (share.thread() == 0) {
    statistics_of<Config>(args, block.number).keepers = count.keepers;
    statistics_of<Config>(args, block.number).has_passes = has_passes;
    args.dq_turns[block.number] = {0, 0, count.first};
  }
  const i32 rows = min(block.rows, Config::tile_columns), threads = args.pass_warps * warp_size;
  if (count.keepers == 0) {
    constexpr i32 row_chunks = chunks_in<Element>(Config::head_dim);
    for (i32 i = share.thread(); i < rows * row_chunks; i += threads) {
      reinterpret_cast<uint4*>(row_of<Element>(args.dq, block.at, i / row_chunks))[i % row_chunks] = uint4{};
    }
  } else if (has_passes) {
    float4* sums = reinterpret_cast<float4*>(sums_at<Config>(args, block.number, 0, 0));
    for (i32 i = share.thread(); i < round_up(rows, warp_rows) * Config::head_dim / 4; i += threads) sums[i] = float4{};
  }
}

/// A warp finds the statistics of as many rows at a time as keep eight loads of each lane in flight.
template <class Config>
struct RowStatistician {
  using Element = typename Config::Element;
  static constexpr i32 row_chunks = chunks_in<Element>(Config::value_dim);
  static constexpr i32 row_lanes = row_chunks > 4 ? 8 : 4;
  static constexpr i32 rounds = row_chunks > 2 * row_lanes ? 1 : (row_chunks > row_lanes ? 2 : 4);
  static constexpr i32 rows = rounds * warp_size / row_lanes;

  static MASKL_INLINE void write(const BackwardArguments& args, const QueryBlock& block, i32 first_row) {
    const i32 lane = lane_index() % row_lanes;
    const auto row_in = [&](i32 round) { return first_row + (round * warp_size + lane_index()) / row_lanes; };
    // Lane i of those that share a row finishes the row of round i.
    const i32 row = row_in(lane);
    const bool is_mine = lane < rounds && row < Config::tile_columns;
    const float lse = is_mine && row < block.rows ? *row_of<float>(args.results.lse, block.at, row) : -infinity();
    float deltas[rounds] = {};
#pragma unroll
    for (i32 round = 0; round < rounds; ++round) {
#pragma unroll
      for (i32 first = 0; first < row_chunks; first += row_lanes) {
        const auto load = [&](const Strided& tensor) {
          const Element* from = row_of<Element>(tensor, block.at, min(row_in(round), block.rows - 1));
          return __ldg(reinterpret_cast<const uint4*>(from) + first + lane);
        };
        if (first + lane >= row_chunks) continue;
        deltas[round] = add_dot<Element>(load(args.results.out), load(args.d_out), deltas[round]);
      }
    }
    float delta = 0;
#pragma unroll
    for (i32 round = 0; round < rounds; ++round) {
#pragma unroll
      for (i32 step = 1; step < row_lanes; step *= 2) deltas[round] += __shfl_xor_sync(all_lanes, deltas[round], step);
      if (lane == round) delta = deltas[round];
    }
    if (is_mine) store(args, block, row, lse, delta);
    __syncwarp();
  }

  static MASKL_INLINE void store(const BackwardArguments& args, const QueryBlock& block, i32 row, float lse,
                                 float delta) {
    StatisticsFor<Config>& statistics = statistics_of<Config>(args, block.number);
    const bool has_weight = lse != -infinity();
    if (has_weight && args.d_lse.data != nullptr) delta -= *row_of<float>(args.d_lse, block.at, row);
    statistics.shift[row] = has_weight ? -lse * (Config::has_score ? 1 : log2_e) : -infinity();
    statistics.delta[row] = has_weight ? delta : 0;
    if constexpr (Config::has_score) {
      statistics.residue[row] = 0;
      if (row == 0) statistics.is_corrected = 0;
    }
  }
};

/// A thread block clears the dK and dV of one.
template <class Config>
MASKL_INLINE void clear_halved_item(const BackwardArguments& args, u32 from_end) {
  using Element = typename Config::Element;
  constexpr i32 warps = backward_pass_threads / warp_size;
  __shared__ Item items[warps];
  Item& item = items[warp_index()];
  if (claim_keys(args, tickets_of(args) - 1 - from_end, item).row == nullptr) return;
  __syncwarp();
  const auto clear = [&](const RowsOut& out) {
    const i32 row_chunks = chunks_in<Element>(out.end);
#pragma unroll 1
    for (i32 i = lane_index(); i < min(out.rows, warp_rows) * row_chunks; i += warp_size)
      reinterpret_cast<uint4*>(row_of<Element>(out.tensor, out.at, i / row_chunks))[i % row_chunks] = uint4{};
  };
  for (i32 key = warp_index() * warp_rows; key < args.plan.grid.rows.size; key += warps * warp_rows) {
    clear(key_rows_of(args, item, args.dk, key, Config::head_dim));
    clear(key_rows_of(args, item, args.dv, key, Config::value_dim));
  }
}

/// Writes a block's statistics, and prepares its dQ. The first thread blocks clear the halved items instead.
template <class Config>
MASKL_INLINE void statistics_kernel(const BackwardArguments& args) {
  constexpr i32 rows = RowStatistician<Config>::rows;
  let_next_kernel_start();
  if (blockIdx.x < static_cast<u32>(args.halved_items)) return clear_halved_item<Config>(args, blockIdx.x);
  const PassShare share(args, blockIdx.x - args.halved_items);
  if (!share.exists(args)) return;
  const QueryBlock block = share.open(args);
  if (block.rows <= 0) {
    for (i32 row = share.thread(); Config::has_score && row < Config::tile_columns; row += args.pass_warps * warp_size)
      statistics_of<Config>(args, block.number).shift[row] = -infinity();
    return;
  }
  const RowSample sample(args);  // Its load hides under the rows'.
#pragma unroll 1
  for (i32 first = share.warp * rows; first < Config::tile_columns; first += args.pass_warps * rows)
    RowStatistician<Config>::write(args, block, first);
  prepare_dq<Config>(args, block, share, sample.allows_turns());
}

/// Turns a block's sums into dQ. A thread takes two rows of a unit at a time.
template <class Config>
MASKL_INLINE void finish_dq_kernel(const BackwardArguments& args) {
  using Element = typename Config::Element;
  constexpr i32 row_units = Config::head_dim / unit_columns;
  // From the end, whose sums are the likeliest to be in L2 still.
  const PassShare share(args, gridDim.x - 1 - blockIdx.x);
  if (!share.exists(args)) return;
  const QueryBlock block = share.open(args);
  if (block.rows <= 0 || statistics_of<Config>(args, block.number).has_passes == 0) return;
#pragma unroll 2
  for (i32 task = share.thread(); task < Config::tile_columns / 2 * row_units; task += args.pass_warps * warp_size) {
    const i32 column = task % row_units * unit_columns;
    const i32 row_in_unit = task / row_units % 8;
    const i32 first_row = task / row_units / 8 * warp_rows;
    if (first_row >= block.rows) break;
    float sums[2][unit_columns];
    read_sums(sums_at<Config>(args, block.number, first_row, column), row_in_unit, sums);
#pragma unroll
    for (i32 which = 0; which < 2; ++which) {
      struct alignas(chunk_bytes) {
        Element at[unit_columns];
      } eight;
#pragma unroll
      for (i32 i = 0; i < unit_columns; i += 2) {
        store_two(&eight.at[i], {sums[which][i] * args.scale, sums[which][i + 1] * args.scale});
      }
      const i32 row = first_row + row_in_unit + 8 * which;
      if (row < block.rows)
        *reinterpret_cast<decltype(eight)*>(row_of<Element>(args.dq, block.at, row) + column) = eight;
    }
  }
}

/// Sums the parts of dK, or in blocks with y = 1 of dV, always in the same order. A thread takes one chunk of a row.
template <class Config>
MASKL_INLINE void sum_parts_kernel(const BackwardArguments& args) {
  using Element = typename Config::Element;
  constexpr i32 chunk_columns = chunk_bytes / sizeof(Element);
  const Batch& batch = args.batch;
  const bool of_values = blockIdx.y == 1;
  const bool is_packed = batch.kv.starts != nullptr;
  const u32 row_chunks = chunks_in<Element>(of_values ? Config::value_dim : Config::head_dim);
  const u32 rows = is_packed ? batch.kv.packed_tokens : batch.kv.max_len;
  const u32 index = blockIdx.x * backward_pass_threads + threadIdx.x;
  const u32 plane = index / row_chunks / rows;
  Corner at{static_cast<i32>(index % row_chunks * chunk_columns), static_cast<i32>(index / row_chunks % rows),
            static_cast<i32>(plane % batch.kv_heads), static_cast<i32>(plane / batch.kv_heads)};
  if (at.outer >= (is_packed ? 1 : batch.sequences)) return;
  struct alignas(chunk_bytes) Chunk {
    Element at[chunk_columns];
  };
  Chunk* const to = reinterpret_cast<Chunk*>(row_of<Element>(of_values ? args.dv : args.dk, at, 0));
  const Strided& parts = of_values ? args.dv_parts : args.dk_parts;
  at.head *= args.parts;
  const Element* from = row_of<Element>(parts, at, 0);

  wait_for_previous_kernel();
  float sums[chunk_columns] = {};
#pragma unroll 8
  for (i32 part = 0; part < args.parts; ++part) {
    const uint4 bits = *reinterpret_cast<const uint4*>(from + part * parts.head_stride);
    const u32 words[4] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
    for (i32 i = 0; i < 4; ++i) {
      if constexpr (is_same<Element, float>) {
        sums[i] += __uint_as_float(words[i]);
      } else {
        sums[2 * i] += unpack<Element>(words[i]).x;
        sums[2 * i + 1] += unpack<Element>(words[i]).y;
      }
    }
  }
  Chunk total;
#pragma unroll
  for (i32 i = 0; i < chunk_columns; i += 2) store_two(&total.at[i], {sums[i], sums[i + 1]});
  *to = total;
}

/// One block for each head, which always sums in the same order.
template <class Config>
MASKL_INLINE void sink_gradients_kernel(const BackwardArguments& args) {
  const Batch& batch = args.batch;
  const i32 h = static_cast<i32>(blockIdx.x);
  constexpr i32 size = Config::tile_columns;
  const float sink = value_for(args.results.sinks, h);
  float sum = 0;
  for (i32 b = 0; b < batch.sequences && sink != -infinity(); ++b) {
    const Extent queries = sequence_of(batch, b).q;
    for (i32 row = static_cast<i32>(threadIdx.x); row < queries.len; row += full_block_threads) {
      const Corner at = corner_of(batch.q, queries, b, h, row);
      const auto& statistics = statistics_of<Config>(args, query_block<size>(args, b, h, queries, row));
      const float residue = Config::has_score ? *statistics.residues(row % size) : 0;
      sum -= __expf(sink - *row_of<float>(args.results.lse, at, 0) + residue * ln_2) * statistics.delta[row % size];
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

  using Element = typename Config::Element;
  const auto clear = [&](const Strided& tensor, i32 heads, i32 row_chunks) {
    for (i32 i = lane_index(); i < heads * row_chunks; i += warp_size) {
      reinterpret_cast<uint4*>(row_of<Element>(tensor, is_packed ? 0 : b, i / row_chunks, row))[i % row_chunks] =
          uint4{};
    }
  };
  clear(of_keys ? args.dk : args.dq, of_keys ? batch.kv_heads : batch.heads, chunks_in<Element>(Config::head_dim));
  if (of_keys) clear(args.dv, batch.kv_heads, chunks_in<Element>(Config::value_dim));
}

}  // namespace maskl::device
