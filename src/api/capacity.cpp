#include "api/capacity.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

#include "api/state.hpp"
#include "core/fail.hpp"
#include "maskl/capacity.hpp"
#include "runtime/host.hpp"

namespace maskl {
namespace {

using api::Need;
using detail::Access;

/// The address of tensors that have a shape alone. Nothing reads it.
alignas(runtime::workspace_alignment) char nowhere;

/// Starts, lengths and offsets, for each side.
constexpr std::size_t held_arrays = 6;

std::size_t array_bytes(const abi::Batch& batch) {
  return runtime::aligned_size((static_cast<std::size_t>(batch.sequences) + 1) * sizeof(abi::i32));
}

void check_sizes(const Capacity& capacity) {
  using Size = std::tuple<const char*, std::int64_t, int>;
  for (const auto& [name, size, least] :
       {Size{"heads", capacity.heads, 1}, Size{"kv_heads", capacity.kv_heads, 0}, Size{"batch", capacity.batch, 1},
        Size{"max_q_len", capacity.max_q_len, 1}, Size{"max_kv_len", capacity.max_kv_len, 1},
        Size{"q_tokens", capacity.q_tokens, 0}, Size{"kv_tokens", capacity.kv_tokens, 0},
        Size{"page_size", capacity.page_size, 0}}) {
    if (size < least || size > abi::position_limit)
      fail(ErrorCode::argument, "a capacity's {} must be {} to 2^30; got {}", name, least, size);
  }
  if (capacity.page_size > 0 && capacity.kv_tokens > 0)
    fail(ErrorCode::argument, "a capacity's keys are paged or packed, but it has both a page_size and kv_tokens");
}

/// The largest inputs that it allows.
Inputs largest_of(const Capacity& capacity) {
  check_sizes(capacity);
  const auto shaped = [&](DType dtype, std::initializer_list<std::int64_t> shape) {
    return Tensor::view(&nowhere, dtype, capacity.device, shape);
  };
  const auto side = [&](std::int64_t tokens, std::int64_t outer, std::int64_t heads, std::int64_t rows) {
    return tokens > 0 ? shaped(capacity.dtype, {tokens, heads, 1}) : shaped(capacity.dtype, {outer, heads, rows, 1});
  };
  const std::int64_t batch = capacity.batch, page_size = capacity.page_size;
  Inputs in{.q = side(capacity.q_tokens, batch, capacity.heads, capacity.max_q_len),
            .k = side(capacity.kv_tokens, batch, capacity.kv_heads > 0 ? capacity.kv_heads : capacity.heads,
                      page_size > 0 ? page_size : capacity.max_kv_len),
            .params = capacity.params,
            .q_offset = align_end,
            .q_lens = shaped(DType::i32, {batch}),
            .kv_lens = shaped(DType::i32, {batch}),
            .max_q_len = capacity.max_q_len,
            .max_kv_len = capacity.max_kv_len};
  if (capacity.q_tokens > 0) in.cu_seqlens_q = shaped(DType::i32, {batch + 1});
  if (capacity.kv_tokens > 0) in.cu_seqlens_kv = shaped(DType::i32, {batch + 1});
  if (page_size > 0) in.page_table = shaped(DType::i32, {batch, runtime::ceil_div(capacity.max_kv_len, page_size)});
  for (Param& param : in.params) {
    if (auto* tensor = std::get_if<Tensor>(&param.value.held))
      tensor->data = &nowhere, tensor->device = capacity.device;
  }
  return in;
}

/// A call with the capacity's shapes, and nothing to read.
struct Largest {
  Largest(const Attention& attention, const Capacity& capacity, const RunOptions& options, Need need)
      : inputs(largest_of(capacity)),
        call(Access::state_of(attention).variants,
             runtime::key_of(Signature{.device = capacity.device,
                                       .dtype = capacity.dtype,
                                       .head_dim = capacity.head_dim,
                                       .value_dim = capacity.value_dim,
                                       .kv_dtype = capacity.kv_dtype,
                                       .paged = capacity.page_size > 0}),
             inputs, need),
        bounds(call),
        problem(bounds.sized_problem_of(call, api::kind_of(options), held)) {
    if (options.for_backward) fail(ErrorCode::unsupported, "a plan that is made for a capacity cannot serve backward");
  }
  Largest(const Largest&) = delete;
  Largest& operator=(const Largest&) = delete;

  std::size_t plan_bytes() const {
    return runtime::aligned_size(call.variant->kernels().plan_bytes(problem)) + bounds.held_bytes();
  }

  Inputs inputs;
  api::Call call;
  api::PlanBounds bounds;
  runtime::HeldLengths held;
  runtime::Problem problem;
};

void check_within(const char* what, std::int64_t most, std::int64_t given) {
  if (given > most)
    fail(ErrorCode::argument, "the plan has the capacity for {} {}, but this call has {}", most, what, given);
}

}  // namespace

namespace api {

PlanBounds::PlanBounds(const Call& largest) : most_(largest.batch), page_size_(largest.page_size) {}

std::size_t PlanBounds::held_bytes() const { return runtime::workspace_alignment + held_arrays * array_bytes(most_); }

void PlanBounds::check(const abi::Batch& given) const {
  if (given.heads != most_.heads || given.kv_heads != most_.kv_heads) {
    fail(ErrorCode::argument, "the plan was made for heads {} over {}, but this call has {} over {}", most_.heads,
         most_.kv_heads, given.heads, given.kv_heads);
  }
  check_within("sequences", most_.sequences, given.sequences);
  const auto check_side = [](const abi::Axis& most, const abi::Axis& axis, const char* side, const char* packed,
                             const char* each) {
    if (most.starts == nullptr && axis.starts != nullptr)
      fail(ErrorCode::argument, "this call has cu_seqlens_{0}, but the plan's capacity has no {0}_tokens", side);
    if (most.starts != nullptr && axis.starts == nullptr)
      fail(ErrorCode::argument, "the plan's capacity has {0}_tokens, but this call has no cu_seqlens_{0}", side);
    check_within(packed, most.packed_tokens, axis.packed_tokens);
    if (runtime::has_fixed_length(axis)) check_within(each, most.max_len, axis.max_len);
  };
  check_side(most_.q, given.q, "q", "packed queries", "queries a sequence");
  check_side(most_.kv, given.kv, "kv", "packed keys", "keys a sequence");
}

const Inputs& PlanBounds::completed(const Inputs& inputs, const runtime::KernelKey& key) const {
  thread_local Inputs whole;
  whole = inputs;
  const auto counted = [](const std::optional<Tensor>& list, std::int64_t spare, std::int64_t otherwise) {
    return list && list->rank > 0 ? std::max(list->shape[0], spare) - spare : otherwise;
  };
  const std::int64_t sequences =
      counted(inputs.cu_seqlens_q, 1,
              counted(inputs.q_lens, 0, counted(inputs.cu_seqlens_kv, 1, counted(inputs.kv_lens, 0, most_.sequences))));
  const auto shaped = [&](std::initializer_list<std::int64_t> shape) {
    return Tensor::view(nullptr, key.dtype, key.device, shape);
  };
  const auto side = [&](const abi::Axis& most, std::int64_t heads, bool is_packed,
                        std::optional<std::int64_t> longest) {
    const auto rows = std::clamp<std::int64_t>(longest.value_or(most.max_len), 0, most.max_len);
    return is_packed ? shaped({most.packed_tokens, heads, 1}) : shaped({sequences, heads, rows, 1});
  };
  whole.q = side(most_.q, most_.heads, inputs.cu_seqlens_q.has_value(), inputs.max_q_len);
  whole.k = inputs.page_table ? shaped({1, most_.kv_heads, std::max<std::int64_t>(page_size_, 1), 1})
                              : side(most_.kv, most_.kv_heads, inputs.cu_seqlens_kv.has_value(), inputs.max_kv_len);
  return whole;
}

runtime::Problem PlanBounds::problem_of(const Call& call, PlanKind kind, void* memory,
                                        runtime::HeldLengths& held) const {
  runtime::Problem problem = call.problem(kind);
  held = {call.batch, static_cast<abi::Reach*>(memory)};
  problem.held = &held;
  problem.batch = most_;
  std::uintptr_t next = reinterpret_cast<std::uintptr_t>(memory) + runtime::workspace_alignment;
  const auto take = [&] { return reinterpret_cast<const abi::i32*>(std::exchange(next, next + array_bytes(most_))); };
  for (const auto& [axis, given] :
       {std::pair{&problem.batch.q, &held.given.q}, std::pair{&problem.batch.kv, &held.given.kv}}) {
    const abi::i32* starts = take();
    const abi::Offset copied{take(), 1, 0, abi::Offset::array32};
    if (axis->starts != nullptr) axis->starts = starts;
    axis->used = take();
    axis->offset = given->offset.data != nullptr ? copied : given->offset;
    given->max_len = std::min(given->max_len, axis->max_len);
  }
  return problem;
}

runtime::Problem PlanBounds::sized_problem_of(const Call& call, PlanKind kind, runtime::HeldLengths& held) const {
  return problem_of(call, kind, &nowhere, held);
}

}  // namespace api

Plan plan_for(const Attention& attention, const Capacity& capacity, const RunOptions& options) {
  const Largest largest(attention, capacity, options, Need::Mask);
  return Access::plan(std::make_shared<detail::PlanState>(Access::owner_of(attention), largest.call, options,
                                                          largest.bounds, largest.plan_bytes()));
}

std::size_t plan_bytes_for(const Attention& attention, const Capacity& capacity, const RunOptions& options) {
  return Largest(attention, capacity, options, Need::Mask).plan_bytes();
}

std::size_t workspace_bytes_for(const Attention& attention, const Capacity& capacity, const RunOptions& options) {
  const Largest largest(attention, capacity, options, Need::MaskAndScore);
  return largest.call.variant->kernels().workspace_bytes(largest.problem);
}

}  // namespace maskl
