// A call as back ends see it: checked by the API, and in one form whatever its layout.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "abi/batch.h"
#include "abi/dropout.h"
#include "abi/faults.h"
#include "compiler/ir/graph.hpp"
#include "maskl/maskl.hpp"

namespace maskl::runtime {

/// What a plan is made from.
struct Problem {
  abi::Batch batch{};
  /// One for each of the graph's parameters, of the type it declares; null where only the score uses it and no score
  /// will run. Tensor axes are shorter than 2^31, and the last axis's stride fits 32 bits.
  std::span<const Value* const> arguments;
  bool batch_invariant = false;
  bool for_backward = false;  ///< As the plan was made, in every call that uses it.
  abi::LengthRules lengths{};
  bool trusts_reads = false;
  /// A digest of all that the host gives a plan that outlives its call, and else 0.
  std::uint64_t stamp = 0;
};

/// A tensor indexed [outer, head, row, dim], where outer is the sequence or the page. A packed tensor has one outer
/// entry with stride 0, and its rows are all the tokens. Row r of sequence b is at [b, h, start + r] unless paged.
struct Rows {
  void* data = nullptr;
  std::int64_t outer_count = 0;
  std::int64_t row_count = 0;
  std::int64_t outer_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t dim_stride = 0;

  bool operator==(const Rows&) const = default;
};

/// Key r of sequence b is row r % row_count of page data[b, r / row_count]. A page out of range is not read.
struct PageTable {
  const std::int32_t* data = nullptr;
  std::int64_t sequence_stride = 0;
  std::int64_t page_stride = 0;
};

/// A float for each head: data[head * stride], or `value` when data is null.
struct PerHead {
  const float* data = nullptr;
  std::int64_t stride = 0;
  float value = 0;
};

struct Operands {
  Rows q, k, v, out;
  Rows lse;  ///< Null data when it is not wanted.
  PageTable pages;
  float scale = 1;
  PerHead k_scale, v_scale;  ///< By key head.
  PerHead sinks;             ///< By query head; -inf without sinks.
  /// Drops nothing and scales by 1, unless the signature has dropout.
  abi::Dropout dropout{.seed_address = nullptr, .seed = 0, .threshold = 0, .kept_scale = 1};
  bool clears_unused = false;  ///< Rows of no sequence get the output 0 and the LSE -inf.
  // A GPU's audit fills these in for the attention kernels.
  abi::Stamp stamp{};
  abi::u32* has_non_finite = nullptr;
};

/// What backward reads and writes besides Operands, whose out and lse it reads. It overwrites every element of what
/// it writes: rows that no sequence uses get zeros.
struct GradientOperands {
  Rows d_out;
  Rows d_lse;  ///< Null data stands for zeros.
  Rows dq, dk, dv;
  /// By parameter: row-major, in the argument's shape. Null unless it is one of the signature's d_params.
  std::array<float*, ir::max_parameters> d_params{};
  float* d_sinks = nullptr;  ///< [heads], or null.
  bool deterministic = false;
};

class Mailbox;

/// Where work runs.
struct Queue {
  Stream stream = nullptr;
  int threads = 0;
  Mailbox* mailbox = nullptr;  ///< For the faults that are found after the call has returned.
};

/// Without a query, there is nothing to plan or to attend.
inline bool has_queries(const abi::Batch& batch) {
  return batch.sequences > 0 && batch.heads > 0 && batch.q.max_len > 0;
}

/// Whether a value is the same for every sequence of the batch.
inline bool same_for_all_sequences(const abi::Batch& batch, bool uses_b) {
  return batch.sequences == 1 || (!uses_b && abi::is_uniform(batch.q) && abi::is_uniform(batch.kv));
}

}  // namespace maskl::runtime
