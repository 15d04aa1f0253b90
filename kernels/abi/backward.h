// The backward kernels' arguments. Host and device code share this file.
#pragma once

#include "abi/launch.h"

namespace maskl::abi {

constexpr i32 backward_pass_threads = 256;

/// The most that the statistics of a block of queries take.
MASKL_SHARED constexpr i32 statistics_bytes(i32 queries) { return (3 * queries + 4) * 4; }

/// The gradients of a score with more reads than this are all added pair by pair.
constexpr i32 most_classified_reads = 4;

/// Whether a sequence's squares of 16 by 16 pairs start at multiples of 16, given the positions of its first query and
/// key. Only then does each diagonal of a square read one entry of a table over an image's axes.
MASKL_SHARED bool aligns_squares(i64 q_offset, i64 kv_offset) { return (q_offset | kv_offset) % warp_rows == 0; }

/// See exact_sums.cuh. Null words mean that sums are plain floats.
constexpr i32 full_words = 9, compact_words = 2;
struct ExactSums {
  float* floats;
  u64* words;  ///< [word][count], so that neighbouring lanes add to the same sectors.
  i64 count;
  bool is_compact;
};

/// For a block of queries. See backward/turns.cuh.
struct DqTurns {
  u32 drawn;
  u32 done;
  i32 first_keeper;  ///< If the key tiles that keep the block follow each other, else -1.
};

struct BackwardArguments {
  TensorMap q_map, k_map, v_map, d_out_map, dk_map, dv_map;  ///< For the Hopper kernel.
  TensorMap table_map;                                       ///< For one that loads a table of pairs.
  Plan plan;                                                 ///< Of the transposed batch.
  Work work;
  Batch batch;
  Tiling query_blocks;
  Results results;  ///< Of the forward pass.
  Strided q, k, v, d_out, d_lse, dq, dk, dv;
  /// What items write: dk and dv themselves, or with `parts` heads for each of theirs, which a last pass sums.
  Strided dk_parts, dv_parts;
  i32 parts;        ///< The items of a key tile: groups of its heads, times query_parts.
  i32 query_parts;  ///< Ranges of its queries.
  /// So that blocks end together, so many of the last items are cut in two by their queries, if `parts` is 1. The first
  /// pass clears their dK and dV, and both halves add to them, which gives the same bits in either order.
  i32 halved_items;
  i32 query_rows, key_rows;  ///< That the tensors have for each sequence, or when packed in all.
  float* d_sinks;
  ExactSums parameter_sums;
  float* statistics;  ///< [head][query block], as backward/statistics.cuh has them
  float* dq_sums;     ///< [head][query block][query][dim], in the order of backward/dq_sums.cuh
  DqTurns* dq_turns;  ///< [head][query block]
  /// With more keepers, passes clear a block's sums and turn them into dQ, instead of its first and last key tile.
  i32 most_keepers_by_turns;
  /// If not 0, turns are taken only where the plan's rows have no more steps than this, on average.
  i32 most_steps_with_turns;
  i32 pass_warps;   ///< That share a block of queries in the passes. A power of two.
  i32 block_items;  ///< That a block takes one after another, if it is not persistent.
  Dropout dropout;
  float scale;
};

}  // namespace maskl::abi
