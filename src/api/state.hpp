// What lies behind the public handles.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "api/call.hpp"
#include "api/memory.hpp"
#include "api/status.hpp"

namespace maskl::detail {

struct AttentionState {
  explicit AttentionState(const Source& text, std::optional<api::Bundled> bundled = {});

  Source source;
  api::Variants variants;
  std::vector<Parameter> parameters;
  Status status;
};

struct PlanState {
  /// Takes the plan's memory, which is left unfilled.
  PlanState(std::shared_ptr<const AttentionState> owner, const api::Call& call, const RunOptions& options);

  /// Fails unless the plan was made for the call's mask, types and shapes.
  void check_shapes(const api::Call& call) const;
  /// Fails unless it was also made for the call's addresses and host scalars.
  void check_values(const api::Call& call) const;
  /// Fails if that scratch space would overwrite the plan.
  void check_outside(const void* scratch, std::size_t scratch_bytes) const;
  /// Fails if the plan's memory is also that of one of the call's tensors.
  void check_apart(const Inputs& inputs, const Outputs* outputs = nullptr, const Gradients* gradients = nullptr) const;
  /// Takes over the addresses and host scalars of a call that passed check_shapes.
  void remember(const api::Call& call);

  /// What a call with these options runs with.
  api::PlanKind kind_for(const RunOptions& options) const;

  void fill(const RunOptions& options) const;
  /// Call after queueing work that touches the plan.
  void note_use(Stream stream) const;

  std::shared_ptr<const AttentionState> attention;
  /// Its arguments point into `values`, and are null for the score's parameters.
  api::Call planned;
  std::vector<Value> values;
  api::PlanKind kind;
  Status status;
  api::Memory memory;
  void* data = nullptr;
  std::size_t bytes = 0;
  /// What `memory` came from, on a GPU and without a workspace.
  std::shared_ptr<runtime::TrackingAllocator> tracker;
};

/// Raises what earlier calls have left in the statuses that a call uses, and returns where this one runs and reports.
runtime::Queue begin_call(const AttentionState& attention, const PlanState* plan, const RunOptions& options);

struct Access {
  static const AttentionState& state_of(const Attention& attention);
  static const PlanState& state_of(const Plan& plan);
  static const std::shared_ptr<StatusState>& state_of(const Status& status);
  static Attention attention(std::shared_ptr<const AttentionState> state) { return Attention(std::move(state)); }
  static Plan plan(std::shared_ptr<PlanState> state) { return Plan(std::move(state)); }
};

}  // namespace maskl::detail
