#include <algorithm>
#include <bit>
#include <functional>
#include <tuple>

#include "api/backends.hpp"
#include "api/state.hpp"
#include "core/fail.hpp"
#include "runtime/arguments/checks.hpp"
#include "runtime/arguments/layout.hpp"
#include "runtime/arguments/overlap.hpp"

namespace maskl {
namespace {

using runtime::text_of;

/// What decides the size of a plan.
auto shape_of(const abi::Axis& axis) {
  return std::tuple(axis.max_len, axis.starts != nullptr, axis.packed_tokens, axis.used != nullptr,
                    axis.offset.stride != 0);
}

auto shape_of(const abi::Batch& batch) {
  return std::tuple(batch.sequences, batch.heads, batch.kv_heads, shape_of(batch.q), shape_of(batch.kv));
}

std::string layout_of(const abi::Axis& axis, std::string_view side) {
  std::string text;
  if (axis.starts != nullptr) text += fmt::format(", cu_seqlens_{} over {} tokens", side, axis.packed_tokens);
  if (axis.used != nullptr) text += fmt::format(", {}_lens", side);
  if (axis.offset.stride != 0) text += fmt::format(", a {}_offset for each sequence", side);
  return text;
}

std::string text_of(const abi::Batch& batch) {
  return fmt::format("lengths {} x {} (batch {}, heads {} over {}{}{})", batch.q.max_len, batch.kv.max_len,
                     batch.sequences, batch.heads, batch.kv_heads, layout_of(batch.q, "q"), layout_of(batch.kv, "kv"));
}

std::string text_of(const runtime::KernelKey& key) {
  return fmt::format("{} queries of dim {} with {}{} values of dim {}, on {}", name_of(key.q_dtype), key.head_dim,
                     key.paged ? "paged " : "", name_of(key.kv_dtype), key.value_dim, text_of(key.device));
}

std::string text_of(const abi::Offset& offset) {
  if (offset.kind == abi::Offset::constant) return std::to_string(offset.value);
  if (offset.kind == abi::Offset::align_end) return "the end";
  return fmt::format("{} at {} with stride {}", offset.kind == abi::Offset::array32 ? "i32" : "i64", offset.data,
                     offset.stride);
}

std::string text_of(const Value& value) {
  const auto text = [](const auto& held) {
    if constexpr (std::is_same_v<decltype(held), const Tensor&>) {
      return fmt::format("{} at {} with strides {}", text_of(held), held.data, text_of(runtime::strides_of(held)));
    } else {
      return fmt::format("{}", held);
    }
  };
  return std::visit(text, value.held);
}

std::string text_of(const void* address) { return fmt::format("the tensor at {}", address); }

/// Floats compare by their bits, so that NaN is itself. The types are known to be equal.
bool is_same(const Value& planned, const Value& given) {
  if (const auto* real = std::get_if<double>(&planned.held)) {
    return std::bit_cast<std::uint64_t>(*real) == std::bit_cast<std::uint64_t>(std::get<double>(given.held));
  }
  const auto* tensor = std::get_if<Tensor>(&planned.held);
  if (tensor == nullptr) return planned == given;
  const auto& other = std::get<Tensor>(given.held);
  return tensor->data == other.data && std::ranges::equal(runtime::strides_of(*tensor), runtime::strides_of(other));
}

bool is_same(const abi::Offset& planned, const abi::Offset& given) {
  return planned.kind == given.kind && planned.value == given.value && planned.data == given.data &&
         planned.stride == given.stride;
}

bool is_same(const void* planned, const void* given) { return planned == given; }

template <class Thing>
void check_same(std::string_view name, const Thing& planned, const Thing& given) {
  if (is_same(planned, given)) return;
  fail(ErrorCode::argument,
       "the plan was made with {} = {}, but this call has {}; call the plan's update() with the new inputs first", name,
       text_of(planned), text_of(given));
}

/// Visits the mask's parameters, which two calls with one mask list in the same order.
template <class Visit>
void for_each_mask_parameter(const api::Call& planned, const api::Call& call, Visit visit) {
  const std::vector<Parameter>& parameters = planned.variant->parameters();
  std::size_t in_call = 0;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (!parameters[i].in_mask) continue;
    while (!call.variant->parameters()[in_call].in_mask) ++in_call;
    visit(parameters[i].type.name, i, *call.arguments[in_call++]);
  }
}

void check_same_mask(const api::Variant& planned, const api::Variant& given, const Source& source) {
  runtime::KernelKey served = planned.key();
  served.dropout = given.key().dropout;
  if (served != given.key()) {
    fail(ErrorCode::argument, "the plan was made for {}, but this call has {}", text_of(planned.key()),
         text_of(given.key()));
  }
  if (planned.mask_digest() == given.mask_digest()) return;
  for (const Parameter& before : planned.parameters()) {
    for (const Parameter& now : given.parameters()) {
      if (!before.in_mask || before.type.name != now.type.name || before.type == now.type) continue;
      const auto words = [](const ParamType& type) {
        const char* dtype = name_of(type.dtype);
        return type.is_tensor ? fmt::format("a {}-d {} tensor", type.rank, dtype) : fmt::format("a host {}", dtype);
      };
      fail(ErrorCode::argument, "the plan was made with '{}' as {}, but this call binds {}", now.type.name,
           words(before.type), words(now.type));
    }
  }
  fail(ErrorCode::argument,
       "the plan was made for another mask, '{}'. Attentions share a plan only if their masks simplify alike, "
       "together with any condition under which their scores are -inf",
       source.mask.empty() ? "true" : source.mask);
}

/// A digest of all that the host gives a plan, but for addresses: the fingerprint judges what those hold. Never 0.
std::uint64_t stamp_of(const api::Call& planned, const runtime::Problem& problem) {
  std::uint64_t digest = std::hash<std::string>()(planned.variant->mask_digest());
  const auto add = [&](auto... numbers) {
    ((digest = abi::scramble64(digest ^ static_cast<std::uint64_t>(numbers))), ...);
  };
  const auto& key = planned.variant->key();
  const abi::Batch& batch = problem.batch;
  add(key.q_dtype, key.kv_dtype, key.head_dim, key.value_dim, key.paged);
  add(batch.sequences, batch.heads, batch.kv_heads, problem.batch_invariant, problem.for_backward,
      problem.held != nullptr);
  for (const abi::Axis* axis : {&batch.q, &batch.kv}) {
    std::apply(add, shape_of(*axis));
    add(axis->offset.kind, axis->offset.value);
  }
  for_each_mask_parameter(planned, planned,
                          [&](const std::string& /*name*/, std::size_t /*index*/, const Value& value) {
                            const auto add_held = [&]<class Held>(const Held& held) {
                              if constexpr (std::is_same_v<Held, Tensor>) {
                                for (const std::int64_t size : runtime::shape_of(held)) add(size);
                              } else {
                                add(std::hash<Held>()(held));
                              }
                            };
                            std::visit(add_held, value.held);
                          });
  return digest | 1;
}

}  // namespace

namespace detail {

PlanState::PlanState(std::shared_ptr<const AttentionState> owner, const api::Call& call, const RunOptions& options)
    : attention(std::move(owner)),
      planned(call),
      values(call.variant->parameters().size()),
      kind(api::kind_of(options)),
      status(options.status ? *options.status : attention->status),
      memory(options, call.device()) {
  planned.arguments.fill(nullptr);
  remember(call);
  if (!runtime::has_queries(planned.batch)) return;
  bytes = api::plan_bytes_of(planned, kind);
  take_memory(options, "plan_bytes()");
}

PlanState::PlanState(std::shared_ptr<const AttentionState> owner, const api::Call& largest, const RunOptions& options,
                     const api::PlanBounds& capacity, std::size_t all_bytes)
    : attention(std::move(owner)),
      planned(largest),
      values(largest.variant->parameters().size()),
      kind(api::kind_of(options)),
      status(options.status ? *options.status : attention->status),
      memory(options, largest.device()),
      bytes(all_bytes),
      bounds(capacity) {
  take_memory(options, "plan_bytes_for()");
  planned.arguments.fill(nullptr);
  remember(largest);
  has_batch = false;
}

void PlanState::take_memory(const RunOptions& options, const char* query) {
  if (api::has_workspace(options)) api::check_workspace(options.workspace, bytes, query);
  if (bytes != 0 && !api::has_workspace(options))
    tracker = api::backend_of(planned.device()).tracking(options.allocator);
  data = tracker ? memory.take_from(tracker, bytes) : memory.take(bytes);
}

api::Call PlanState::call_for_update(const Inputs& inputs) const {
  if (!bounds || inputs.q.rank != 0 || inputs.k.rank != 0) return {attention->variants, inputs, api::Need::Mask};
  runtime::KernelKey key = planned.variant->key();
  key.paged = inputs.page_table.has_value();
  return {attention->variants, key, bounds->completed(inputs, key), api::Need::Mask};
}

void PlanState::check_has_batch() const {
  if (has_batch) return;
  fail(ErrorCode::argument, "a plan that was made for a capacity is empty until its update() is given a step's inputs");
}

void PlanState::check_shapes(const api::Call& call) const {
  if (bounds) {
    bounds->check(call.batch);
  } else if (shape_of(planned.batch) != shape_of(call.batch)) {
    fail(ErrorCode::argument, "the plan was made for {}, but this call has {}", text_of(planned.batch),
         text_of(call.batch));
  }
  if (planned.variant != call.variant) check_same_mask(*planned.variant, *call.variant, attention->source);
  for_each_mask_parameter(planned, call, [&](const std::string& name, std::size_t index, const Value& given) {
    const auto* before = std::get_if<Tensor>(&values[index].held);
    if (before != nullptr &&
        !std::ranges::equal(runtime::shape_of(*before), runtime::shape_of(std::get<Tensor>(given.held)))) {
      fail(ErrorCode::argument, "the plan was made with '{}' as {}, but this call binds {}", name, text_of(*before),
           text_of(std::get<Tensor>(given.held)));
    }
  });
}

void PlanState::check_values(const api::Call& call) const {
  check_has_batch();
  const abi::Batch& before = planned.batch;
  // What a plan holds a copy of is compared by its contents, when the call runs.
  const auto is_copied = [&](const abi::Axis& one, const abi::Axis& other) {
    return bounds && one.offset.data != nullptr && other.offset.data != nullptr;
  };
  if (!is_copied(before.q, call.batch.q)) check_same("q_offset", before.q.offset, call.batch.q.offset);
  if (!is_copied(before.kv, call.batch.kv)) check_same("kv_offset", before.kv.offset, call.batch.kv.offset);
  if (!bounds) {
    check_same("cu_seqlens_q", before.q.starts, call.batch.q.starts);
    check_same("cu_seqlens_kv", before.kv.starts, call.batch.kv.starts);
    check_same("q_lens", before.q.used, call.batch.q.used);
    check_same("kv_lens", before.kv.used, call.batch.kv.used);
  }
  for_each_mask_parameter(planned, call, [&](const std::string& name, std::size_t index, const Value& given) {
    check_same(name, values[index], given);
  });
}

void PlanState::check_outside(const void* scratch, std::size_t scratch_bytes) const {
  const auto plan_begin = reinterpret_cast<std::uintptr_t>(data);
  const auto scratch_begin = reinterpret_cast<std::uintptr_t>(scratch);
  if (std::max(plan_begin, scratch_begin) < std::min(plan_begin + bytes, scratch_begin + scratch_bytes)) {
    fail(ErrorCode::argument, "the workspace at {} must lie outside the plan, whose {} bytes start at {}", scratch,
         bytes, data);
  }
}

void PlanState::check_apart(const Inputs& inputs, const Outputs* outputs, const Gradients* gradients) const {
  if (!memory.is_allocated()) runtime::check_apart({"plan", data, bytes}, inputs, outputs, gradients);
}

void PlanState::remember(const api::Call& call) {
  planned.batch = call.batch;
  planned.lengths = call.lengths;
  planned.pages = call.pages;
  planned.page_size = call.page_size;
  has_batch = true;
  for_each_mask_parameter(planned, call, [&](const std::string& /*name*/, std::size_t index, const Value& given) {
    values[index] = given;
    planned.arguments[index] = &values[index];
  });
  runtime::HeldLengths held;
  const runtime::Problem problem = problem_of(planned, {}, held);
  if (runtime::has_queries(problem.batch)) kind.stamp = stamp_of(planned, problem);
}

runtime::Problem PlanState::problem_of(const api::Call& call, const RunOptions& options,
                                       runtime::HeldLengths& held) const {
  api::PlanKind running = kind;
  running.trusts_reads |= options.trust_reads;
  if (!bounds) return call.problem(running);
  return bounds->problem_of(call, running, static_cast<std::byte*>(data) + (bytes - bounds->held_bytes()), held);
}

void PlanState::fill(const RunOptions& options) const {
  const runtime::Queue queue = api::queue_of(options.stream, options.threads);
  runtime::HeldLengths held;
  const runtime::Problem problem = problem_of(planned, options, held);
  if (!runtime::has_queries(problem.batch)) return;
  const runtime::Kernels& kernels = planned.variant->kernels();
  if (bounds && kernels.plan_bytes(problem) > bytes - bounds->held_bytes())
    fail(ErrorCode::internal, "a batch within a plan's capacity needs more memory than the plan has");
  kernels.plan(problem, data, queue);
  note_use(options.stream);
}

void PlanState::note_use(Stream stream) const {
  if (tracker) tracker->note_use(stream);
}

const PlanState& Access::state_of(const Plan& plan) {
  if (!plan.state_) fail(ErrorCode::argument, "this Plan was moved from");
  return *plan.state_;
}

}  // namespace detail

void Plan::update(const RunOptions& options) {
  const detail::PlanState& state = detail::Access::state_of(*this);
  detail::Access::state_of(state.status)->raise_before_call();
  state.check_has_batch();
  if (options.check_reads) api::check_reads(state.planned, api::Need::Mask, options.stream);
  state.fill(options);
}

void Plan::update(const Inputs& inputs, const RunOptions& options) {
  const detail::PlanState& state = detail::Access::state_of(*this);
  detail::Access::state_of(state.status)->raise_before_call();
  const api::Call call = state.call_for_update(inputs);
  state.check_shapes(call);
  state.check_apart(inputs);
  // Whatever can be refused is refused before the plan changes.
  api::queue_of(options.stream, options.threads);
  if (options.check_reads) api::check_reads(call, api::Need::Mask, options.stream);
  state_->remember(call);
  state.fill(options);
}

const Status& Plan::status() const { return detail::Access::state_of(*this).status; }

BlockMask Plan::block_mask(const BlockMaskOptions& options) const {
  const detail::PlanState& state = detail::Access::state_of(*this);
  state.check_has_batch();
  BlockMaskOptions chosen = options;
  chosen.trust_reads |= state.kind.trusts_reads;
  return api::block_mask_of(state.planned, chosen);
}

}  // namespace maskl
