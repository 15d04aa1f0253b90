// The backward kernels' arguments. Host and device code share this file.
#pragma once

#include "abi/launch.h"

namespace maskl::abi {

constexpr i32 most_backward_warps = 8;
constexpr i32 backward_pass_threads = 256;

/// The most that the statistics of a block of queries take.
MASKL_SHARED constexpr i32 statistics_bytes(i32 queries) { return (3 * queries + 4) * 4; }

/// See exact_sums.cuh. Null digits mean that sums are plain floats.
constexpr i32 exact_digits = 9;
struct ExactSums {
  float* floats;
  u64* digits;  ///< [float][exact_digits]
};

struct RoundingArguments {
  ExactSums sums;
  i64 first;
  i64 count;
  float* rounded;
};

struct BackwardArguments {
  TensorMap q_map, k_map, v_map, d_out_map, dk_map, dv_map;  ///< For the Hopper kernel.
  Plan plan;                                                 ///< Of the transposed batch.
  Work work;
  Batch batch;
  Tiling query_blocks;
  Results results;  ///< Of the forward pass.
  Strided q, k, v, d_out, d_lse, dq, dk, dv;
  i32 query_rows, key_rows;  ///< That the tensors have for each sequence, or when packed in all.
  float* d_sinks;
  ExactSums parameter_sums;
  float* statistics;  ///< [head][query block], as backward/statistics.cuh has them
  float* dq_sums;     ///< [head][query block][query][dim], in the order of backward/dq_sums.cuh
  u32* progress;      ///< [item][warp], zero on entry, in the deterministic mode; else null.
  Dropout dropout;
  float scale;
};

}  // namespace maskl::abi
