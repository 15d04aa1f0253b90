// What lies behind the public handles.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "api/call.hpp"
#include "api/capacity.hpp"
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
  /// The same for a capacity, whose shapes the call has.
  PlanState(std::shared_ptr<const AttentionState> owner, const api::Call& largest, const RunOptions& options,
            const api::PlanBounds& capacity, std::size_t all_bytes);

  /// The call that Plan::update makes of its inputs.
  api::Call call_for_update(const Inputs& inputs) const;
  /// Fails if it was made for a capacity, and has yet to be given a batch.
  void check_has_batch() const;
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

  /// What a call that passed check_shapes runs with. It may point to `held`.
  runtime::Problem problem_of(const api::Call& call, const RunOptions& options, runtime::HeldLengths& held) const;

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
  std::optional<api::PlanBounds> bounds;  ///< If it was made for a capacity.
  bool has_batch = true;

 private:
  void take_memory(const RunOptions& options, const char* query);
};

/// Raises what earlier calls have left in the statuses that a call uses, and returns where this one runs and reports.
runtime::Queue begin_call(const AttentionState& attention, const PlanState* plan, const RunOptions& options);

struct Access {
  static const AttentionState& state_of(const Attention& attention);
  static const std::shared_ptr<const AttentionState>& owner_of(const Attention& attention) { return attention.state_; }
  static const PlanState& state_of(const Plan& plan);
  static const std::shared_ptr<StatusState>& state_of(const Status& status);
  static Attention attention(std::shared_ptr<const AttentionState> state) { return Attention(std::move(state)); }
  static Plan plan(std::shared_ptr<PlanState> state) { return Plan(std::move(state)); }
};

}  // namespace maskl::detail
