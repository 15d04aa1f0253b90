#include "api/state.hpp"
#include "core/fail.hpp"
#include "runtime/arguments/layout.hpp"
#include "runtime/arguments/overlap.hpp"

namespace maskl {
namespace {

using detail::Access;

/// A backward call, with the kernels for the gradients that it wants.
struct BackwardCall : api::Call {
  BackwardCall(const Attention& attention, const Inputs& inputs, const Gradients& gradients)
      : Call(Access::state_of(attention).variants, inputs, api::Need::MaskAndScore),
        kernels(variant->backward_kernels(
            api::differentiable_set(variant->parameters(), gradients.d_params, &Param::name))) {}

  std::size_t workspace_bytes(const RunOptions& options) const {
    return kernels.backward_workspace_bytes(problem({.for_backward = true}), options.deterministic);
  }

  const runtime::Kernels& kernels;
};

}  // namespace

void Attention::backward(const Plan& plan, const Inputs& inputs, const Outputs& outputs, const Gradients& gradients,
                         const RunOptions& options) const {
  const detail::PlanState& planned = Access::state_of(plan);
  const runtime::Queue queue = begin_call(Access::state_of(*this), &planned, options);
  const BackwardCall call(*this, inputs, gradients);
  if (!planned.kind.for_backward) fail(ErrorCode::argument, "backward needs a plan that was made with for_backward");
  planned.check_shapes(call);
  planned.check_values(call);
  const runtime::Operands operands = runtime::operands_of(inputs, call.batch, &outputs);
  const runtime::GradientOperands written =
      runtime::gradients_of(inputs, outputs, gradients, call.variant->parameters(), options);
  if (api::has_workspace(options)) {
    const std::size_t bytes = call.workspace_bytes(options);
    api::check_workspace(options.workspace, bytes, "backward_workspace_bytes()");
    planned.check_outside(options.workspace.data, bytes);
    runtime::check_apart({"workspace", options.workspace.data, bytes}, inputs, &outputs, &gradients);
  }
  planned.check_apart(inputs, &outputs, &gradients);
  if (options.check_reads && runtime::has_queries(call.batch))
    api::check_reads(call, api::Need::MaskAndScore, options.stream);

  api::Memory scratch(options, call.device());
  call.kernels.backward(call.problem(planned.kind), planned.data, operands, written, scratch, queue);
  planned.note_use(options.stream);
}

void Attention::backward(const Inputs& inputs, const Outputs& outputs, const Gradients& gradients,
                         const RunOptions& options) const {
  const runtime::Queue queue = begin_call(Access::state_of(*this), nullptr, options);
  const BackwardCall call(*this, inputs, gradients);
  const runtime::Operands operands = runtime::operands_of(inputs, call.batch, &outputs);
  const runtime::GradientOperands written =
      runtime::gradients_of(inputs, outputs, gradients, call.variant->parameters(), options);
  // Forward has judged the reads.
  const api::PlanKind kind{.batch_invariant = options.batch_invariant, .for_backward = true, .trusts_reads = true};
  const std::size_t plan_bytes = api::plan_bytes_of(call, kind);
  if (api::has_workspace(options)) {
    const std::size_t bytes = plan_bytes + call.workspace_bytes(options);
    api::check_workspace(options.workspace, bytes, "plan_bytes() with for_backward + backward_workspace_bytes()");
    runtime::check_apart({"workspace", options.workspace.data, bytes}, inputs, &outputs, &gradients);
  }
  if (options.check_reads) api::check_reads(call, api::Need::MaskAndScore, options.stream);

  api::Memory plan_memory(options, call.device());
  api::Memory scratch(options, call.device(), plan_bytes);
  void* plan = runtime::has_queries(call.batch) ? plan_memory.take(plan_bytes) : nullptr;
  if (plan != nullptr) call.variant->kernels().plan(call.problem(kind), plan, queue);
  call.kernels.backward(call.problem(kind), plan, operands, written, scratch, queue);
}

std::size_t Attention::backward_workspace_bytes(const Inputs& inputs, const Gradients& gradients,
                                                const RunOptions& options) const {
  return BackwardCall(*this, inputs, gradients).workspace_bytes(options);
}

}  // namespace maskl
