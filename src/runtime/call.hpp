// A call as back ends see it: checked by the API, and in one form whatever its layout.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "abi/batch.h"
#include "abi/dropout.h"
#include "abi/faults.h"
#include "compiler/ir/graph.hpp"
#include "maskl/maskl.hpp"

namespace maskl::runtime {

/// Key r of sequence b is row r % row_count of page data[b, r / row_count]. A page out of range is not read.
struct PageTable {
  const std::int32_t* data = nullptr;
  std::int64_t sequence_stride = 0;
  std::int64_t page_stride = 0;
};

struct HeldLengths;
struct TensorOrder;

/// The start of a plan's head is left to its seal.
inline constexpr std::int64_t room_for_seal = 4352;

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
  /// Where a plan looks for shared prefixes, unless its data is null. A call that uses the plan may have another.
  PageTable pages{};
  std::int64_t page_size = 0;
  /// Null unless the plan was made for a capacity, which `batch` then is.
  const HeldLengths* held = nullptr;
  std::int64_t plan_head = 0;  ///< The bytes at the plan's start that hold the order of its tokens.
  int box_tokens = 0;          ///< Of the tile that a lattice's boxes were chosen for.
  double keys_of_a_row = 0;    ///< How many a row of tiles is expected to visit, where a lattice tells.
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
  const TensorOrder* order = nullptr;  ///< In a call of a reordered program.

  bool operator==(const Rows&) const = default;
};

/// A float for each sequence and key head, or `value` for all when data is null.
struct Scales {
  const float* data = nullptr;
  std::int64_t sequence_stride = 0;
  std::int64_t head_stride = 0;
  float value = 1;
};

/// A logit for each query head, or -inf when data is null.
struct Sinks {
  const void* data = nullptr;
  std::int64_t stride = 0;
  DType dtype = DType::f32;
};

struct Operands {
  Rows q, k, v, out;
  Rows lse;     ///< Null data when it is not wanted.
  Rows q_tail;  ///< Null data unless each query is in two parts.
  int tail_dim = 0;
  PageTable pages;
  float scale = 1;
  Scales q_scale, k_scale, v_scale;
  Sinks sinks;
  /// Drops nothing and scales by 1, unless the signature has dropout.
  abi::Dropout dropout{.seed_address = nullptr, .seed = 0, .threshold = 0, .kept_scale = 1};
  bool clears_unused = false;  ///< Rows of no sequence get the output 0 and the LSE -inf.
  // A GPU's audit fills these in for the attention kernels.
  abi::Stamp stamp{};
  abi::u32* has_non_finite = nullptr;
};

/// Row-major, in the argument's shape.
struct ParameterGradient {
  void* data = nullptr;
  DType dtype = DType::f32;  ///< Or the argument's own, if that is f16 or bf16.
};

/// What backward reads and writes besides Operands, whose out and lse it reads. It overwrites every element of what
/// it writes: rows that no sequence uses get zeros.
struct GradientOperands {
  Rows d_out;
  Rows d_lse;  ///< Null data stands for zeros.
  Rows dq, dk, dv;
  /// By parameter. Null data unless it is one of the signature's d_params.
  std::array<ParameterGradient, ir::max_parameters> d_params{};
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

/// The position of the first token of one of the batch's axes, if the host knows it and all sequences share it.
inline std::optional<std::int64_t> known_offset(const abi::Batch& batch, const abi::Axis& axis) {
  if (axis.offset.kind == abi::Offset::constant) return axis.offset.value;
  const bool follows_known_keys = axis.offset.kind == abi::Offset::align_end &&
                                  batch.kv.offset.kind == abi::Offset::constant && abi::is_uniform(batch.q) &&
                                  abi::is_uniform(batch.kv);
  if (!follows_known_keys) return std::nullopt;
  return std::int64_t{batch.kv.offset.value} + batch.kv.max_len - batch.q.max_len;
}

/// Whether a value is the same for every sequence of the batch.
inline bool same_for_all_sequences(const abi::Batch& batch, bool uses_b) {
  return batch.sequences == 1 || (!uses_b && abi::is_uniform(batch.q) && abi::is_uniform(batch.kv));
}

}  // namespace maskl::runtime
