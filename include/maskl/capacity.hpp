// Plans made for a capacity. One of them, at a fixed address and with a fixed layout, serves every batch up to its
// bounds, so CUDA graphs of several sizes can share it.
//
//   auto plan = maskl::plan_for(attention, {.heads = 32, .kv_heads = 8, .batch = 256, .max_q_len = 1,
//                                           .max_kv_len = 32768, .q_tokens = 256, .page_size = 16});
//   plan.update({.q_offset = maskl::align_end, .cu_seqlens_q = starts, .kv_lens = lengths, .page_table = table});
//   attention.forward(plan, inputs, outputs);  // or replay a graph that holds this call
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "maskl/maskl.hpp"

namespace maskl {

struct Capacity {
  /// These are the same in every call, and mean what a Signature's do.
  Device device{};
  DType dtype = DType::bf16;
  int head_dim = 128;
  int value_dim = 0;
  std::optional<DType> kv_dtype{};
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;  ///< 0 means heads.

  /// The most sequences, and the most queries and keys that one of them has.
  std::int64_t batch = 0, max_q_len = 0, max_kv_len = 0;
  /// The most tokens of a packed q, and of packed k and v. 0 means that they are not packed.
  std::int64_t q_tokens = 0, kv_tokens = 0;
  std::int64_t page_size = 0;  ///< 0 means that k and v are not paged.
  /// Only their types and shapes are read. Every call gives the mask's tensors in these shapes, whatever its batch.
  Params params{};
};

/// A plan that is empty until its update() is given a step's inputs, which may leave q, k and v unset. It copies their
/// lengths and offsets. A forward() call must have the same, but in any tensors, and with any number of idle sequences
/// after them. It does not serve backward().
MASKL_API Plan plan_for(const Attention& attention, const Capacity& capacity, const RunOptions& options = {});

/// The Workspace that plan_for() needs, and the one that every forward() with that plan does.
MASKL_API std::size_t plan_bytes_for(const Attention& attention, const Capacity& capacity,
                                     const RunOptions& options = {});
MASKL_API std::size_t workspace_bytes_for(const Attention& attention, const Capacity& capacity,
                                          const RunOptions& options = {});

}  // namespace maskl
