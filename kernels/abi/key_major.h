// Lists turned inside out, and the arguments of the kernels that use them. Host and device code share this file.
#pragma once

#include "abi/backward.h"
#include "abi/gather.h"

namespace maskl::abi {

constexpr i32 inverting_threads = 256;
/// For each list.
MASKL_SHARED i32 inverting_threads_for(i32 room) { return room <= most_entries_by_thread ? 1 : 4; }
/// A remainder's queries for one tile of keys make at most so many items.
constexpr i32 most_other_pieces = 4;
/// A bin is sorted by a bit for each query of its chunk, in shared memory.
constexpr i32 most_chunk_queries = 1 << 17;
/// A run's values on Hopper are filled to a multiple of this.
constexpr i32 run_result_columns = 32;

/// The queries of one chunk of a sequence that list a run of keys, or whose remainder reaches a tile of them.
struct Bin {
  i32 first_list;  ///< That of the sequence's first query.
  i32 first_key;
  i32 pairs;
  i32 next_pair;
  i32 flipped_first_query;  ///< position_limit less the remainder's first query, so that zeros are an empty bin.
  i32 end_query;
};

/// Of a stretch of bins.
struct BinTotals {
  i32 pairs;
  i32 items;
};

/// Some keys, and the queries that visit them.
struct KeyItem {
  i32 first_list;
  KeyRun keys;  ///< They may overhang the sequence.
  i32 first;    ///< Pair, or for a remainder query.
  i32 count;
  bool is_listed;
};

/// A counting sort of lists that have one query each.
struct Inversion {
  Bin* bins;   ///< [group of heads][sequence][chunk][run, then tile]
  i32* pairs;  ///< By bin: query * room + the run's place in that query's list.
  KeyItem* items;
  i32* item_count;
  BinTotals* totals;
  i32 bin_count;
  i32 bins_per_head;
  i32 chunks;
  i32 chunk_queries;  ///< Few enough that their rows stay in L2 while their bins are worked on.
  i32 item_queries;   ///< The most in an item of listed keys, so that a run which every query lists is shared out.
  i32 item_keys;      ///< Also the size of a remainder's tiles, if they are binned.
  bool bins_others;
};

struct alignas(16) RunWeight {
  PartialWeight weight;
  float unit;  ///< Of the run's values.
};

struct KeyMajorArguments : GatherArguments {
  Inversion inversion;
  ListPlan groups;  ///< Only its slots: the queries that a block finishes.
  // Hopper's kernels have these instead of partials. See gather/hopper/run_results.cuh.
  RunWeight* run_weights;
  void* run_values;
  u32* tickets;  ///< One counter for each of the two.
};

/// What backward knows of a row before it starts. Zeros are a row that does not exist.
struct alignas(16) RowStatistics {
  float shift;    ///< Minus the log-sum-exp: in bits without a score, else natural.
  float delta;    ///< dO . O - dLSE
  float residue;  ///< What rounding took from the shift, in bits.
  i32 number;     ///< One more than the row's in the sums.
  i32 head;
  i32 position;
  float d_sink;  ///< Its share of that gradient.
};

/// A gradient, indexed [outer][row][head], in f32 or exactly in i64. Of each 16 columns, a lane's are 2 i, 2 i + 1,
/// 2 i + 8 and 2 i + 9: floats of those lie together, and ints four apart. See gather/backward/sums.cuh.
struct RowSums {
  void* data;     ///< Null in the run that only finds `greatest`.
  u32* greatest;  ///< The bits of each row's greatest addend, or null for floats.
  i32 rows;
  i32 heads;
};

struct ListBackwardArguments : GatherArguments {
  Inversion inversion;
  Strided d_out, d_lse;
  RowStatistics* statistics;  ///< Indexed as dq is.
  RowSums dq, dk, dv;
  ExactSums parameter_sums;
  u32* tickets;
  /// In query-major order, sorted lists are taken in passes, each over about so many keys that their sums stay in L2.
  i32 pass, passes;
  i32 pass_keys;
};

struct SinkSumsArguments {
  const RowStatistics* statistics;
  float* d_sinks;
  i32 tokens;
};

struct FinishSumsArguments {
  RowSums sums;
  Strided tensor;
  i64 rows;  ///< Of the tensor, which may have more than the sums.
  i64 outers;
  i32 dim;
  float factor;
};

}  // namespace maskl::abi
