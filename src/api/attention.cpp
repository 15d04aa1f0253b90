#include "api/backends.hpp"
#include "api/state.hpp"
#include "core/fail.hpp"
#include "core/fork.hpp"
#include "runtime/arguments/layout.hpp"
#include "runtime/arguments/overlap.hpp"

namespace maskl {

using api::Need;
using detail::Access;

namespace {

const runtime::Kernels& backward_kernels_of(const api::Variant& variant, const Signature& signature) {
  return variant.backward_kernels(api::differentiable_set(variant.parameters(), signature.d_params));
}

/// Also refuses what a forward call cannot do with the options that it has.
runtime::Operands forward_operands(const api::Call& call, const Inputs& inputs, const Outputs& outputs,
                                   const RunOptions& options) {
  runtime::Operands operands = runtime::operands_of(inputs, call.batch, &outputs);
  operands.clears_unused = options.clear_unused;
  if (!runtime::has_queries(call.batch)) {
    if (outputs.out.elements() == 0 || !options.clear_unused) return operands;
    fail(ErrorCode::argument, "q has {} tokens, but cu_seqlens_q has no sequence", call.batch.q.packed_tokens);
  }
  const auto is_capturing = [&] { return api::backend_of(call.device()).is_capturing(call.device(), options.stream); };
  if (inputs.dropout > 0 && !inputs.seed && is_capturing()) {
    fail(ErrorCode::argument,
         "each replay of a graph would drop the same weights; give a seed, as a 0-d tensor that changes");
  }
  // Padded lengths that differ are nearly always decoding that lacks its offset, which is worth a wait to refuse.
  if (call.lengths.must_match && inputs.q_lens && !is_capturing()) api::check_lengths_now(call, options.stream);
  return operands;
}

}  // namespace

detail::AttentionState::AttentionState(const Source& text, std::optional<api::Bundled> bundled)
    : source(text),
      variants(text, std::move(bundled)),
      parameters(variants.parsed().lower({}, lang::Purpose::Inspect).program.graph.parameters()) {}

const detail::AttentionState& Access::state_of(const Attention& attention) {
  if (!attention.state_) fail(ErrorCode::argument, "this Attention was moved from");
  return *attention.state_;
}

Attention compile(const Source& source) {
  const ForkGuard guard;  // The first call sets up the front end's static tables.
  return Access::attention(std::make_shared<detail::AttentionState>(source));
}

const char* version() { return MASKL_VERSION; }

Signature signature_of(const Inputs& inputs) {
  Signature signature = runtime::signature_for(runtime::key_of(inputs), {});
  for (const Param& param : inputs.params) signature.params.push_back(api::type_of(param));
  return signature;
}

const Source& Attention::source() const { return Access::state_of(*this).source; }

const std::vector<Parameter>& Attention::parameters() const { return Access::state_of(*this).parameters; }

const Status& Attention::status() const { return Access::state_of(*this).status; }

void Attention::prepare(const Signature& signature) const {
  const api::Variant& variant = Access::state_of(*this).variants.find(signature);
  if (signature.backward) backward_kernels_of(variant, signature).prepare_backward();
  variant.kernels().prepare();
}

bool Attention::is_prepared(const Signature& signature) const {
  const api::Variant& variant = Access::state_of(*this).variants.find(signature);
  return variant.is_prepared() && (!signature.backward || backward_kernels_of(variant, signature).is_prepared());
}

Plan Attention::plan(const Inputs& inputs, const RunOptions& options) const {
  const api::Call call(Access::state_of(*this).variants, inputs, Need::Mask);
  Plan plan = Access::plan(std::make_shared<detail::PlanState>(state_, call, options));
  Access::state_of(plan).check_apart(inputs);
  plan.update(options);
  return plan;
}

void Attention::forward(const Plan& plan, const Inputs& inputs, const Outputs& outputs,
                        const RunOptions& options) const {
  const detail::PlanState& planned = Access::state_of(plan);
  const runtime::Queue queue = begin_call(Access::state_of(*this), &planned, options);
  const api::Call call(Access::state_of(*this).variants, inputs, Need::MaskAndScore);
  planned.check_shapes(call);
  planned.check_values(call);
  const runtime::Operands operands = forward_operands(call, inputs, outputs, options);
  if (!runtime::has_queries(call.batch)) return;
  runtime::HeldLengths held;
  const runtime::Problem problem = planned.problem_of(call, options, held);
  if (api::has_workspace(options)) {
    const std::size_t bytes = call.variant->kernels().workspace_bytes(problem);
    api::check_workspace(options.workspace, bytes, planned.bounds ? "workspace_bytes_for()" : "workspace_bytes()");
    planned.check_outside(options.workspace.data, bytes);
    runtime::check_apart({"workspace", options.workspace.data, bytes}, inputs, &outputs);
  }
  planned.check_apart(inputs, &outputs);
  if (options.check_reads) api::check_reads(call, Need::MaskAndScore, options.stream);

  api::Memory scratch(options, call.device());
  call.variant->kernels().forward(problem, planned.data, operands, scratch, queue);
  planned.note_use(options.stream);
}

void Attention::forward(const Inputs& inputs, const Outputs& outputs, const RunOptions& options) const {
  const runtime::Queue queue = begin_call(Access::state_of(*this), nullptr, options);
  const api::Call call(Access::state_of(*this).variants, inputs, Need::MaskAndScore);
  const runtime::Operands operands = forward_operands(call, inputs, outputs, options);
  if (!runtime::has_queries(call.batch)) return;
  const std::size_t plan_bytes = api::plan_bytes_of(call, api::kind_of(options));
  if (api::has_workspace(options)) {
    const std::size_t bytes = plan_bytes + api::workspace_bytes_of(call, api::kind_of(options));
    api::check_workspace(options.workspace, bytes, "plan_bytes() + workspace_bytes()");
    runtime::check_apart({"workspace", options.workspace.data, bytes}, inputs, &outputs);
  }
  if (options.check_reads) api::check_reads(call, Need::MaskAndScore, options.stream);

  const runtime::Kernels& kernels = call.variant->kernels();
  const runtime::Problem problem = call.problem(api::kind_of(options));
  api::Memory plan_memory(options, call.device());
  api::Memory scratch(options, call.device(), plan_bytes);
  void* plan = plan_memory.take(plan_bytes);
  kernels.plan(problem, plan, queue);
  kernels.forward(problem, plan, operands, scratch, queue);
}

std::size_t Attention::plan_bytes(const Inputs& inputs, const RunOptions& options) const {
  return api::plan_bytes_of({Access::state_of(*this).variants, inputs, Need::Mask}, api::kind_of(options));
}

std::size_t Attention::workspace_bytes(const Inputs& inputs, const RunOptions& options) const {
  const api::Call call(Access::state_of(*this).variants, inputs, Need::MaskAndScore);
  return api::workspace_bytes_of(call, api::kind_of(options));
}

BlockMask Attention::block_mask(const Inputs& inputs, const BlockMaskOptions& options) const {
  const api::Call call(Access::state_of(*this).variants, runtime::block_mask_key(inputs.q.device), inputs, Need::Mask);
  return api::block_mask_of(call, options);
}

}  // namespace maskl
