// Finds the faults that only the device can see, without waiting for it. A plan is sealed with a fingerprint of its
// tensors, and one small kernel follows each call: see kernels/audit/audit.cuh.
//
// A plan is a Seal if it outlives its call, then the families' parts, and then a tail with the mask's verdicts and the
// search for them. A plan that does not outlive its call has no Seal, so that it overwrites any that was there.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "backends/cuda/audit/search.hpp"
#include "backends/cuda/families/family.hpp"

namespace maskl::cuda {

class Audit {
 public:
  /// It refers to the program.
  explicit Audit(const DeviceProgram& program);

  void add_all_modules(ModuleList& modules) const;

  /// Where the families' parts of a plan start.
  static Carver past_seal(const runtime::Problem& problem, const void* plan);
  /// `tail` is past the parts.
  void reserve_plan(const runtime::Problem& problem, Carver& tail) const;
  void add_plan_modules(const runtime::Problem& problem, ModuleList& modules) const;
  /// Follows the families' planning.
  void seal(const runtime::Problem& problem, void* plan, Carver& tail, const Bindings& bindings) const;

  /// The most that a Call can take at these shapes.
  void reserve_workspace(const runtime::Problem& problem, Carver& workspace) const;

  /// The audit of one forward or backward call.
  class Call {
   public:
    /// It tells the attention kernels, through `operands`, what they must do for the audit.
    Call(const Audit& audit, const Gpu& gpu, const runtime::Problem& problem, const void* plan,
         const runtime::Queue& queue, runtime::Operands& operands);

    void add_modules(ModuleList& modules) const;
    std::size_t workspace_bytes() const;
    /// Before the forward kernels.
    void search_score(Carver& workspace);
    bool reads_plan_tail() const { return reads_verdicts_; }
    void find_verdicts(Carver tail);

    /// After the attention kernels, with the tensors that those were given.
    void follow_forward(const runtime::Operands& operands, const Bindings& bindings);
    void follow_backward(const runtime::GradientOperands& gradients, const Bindings& bindings);

   private:
    void launch(std::int64_t wanted_warps, const Bindings& bindings);

    const Audit& audit_;
    const Gpu& gpu_;
    const runtime::Problem& problem_;
    const runtime::Queue& queue_;
    std::optional<DeviceSearch::Need> score_search_;
    bool reads_verdicts_ = false;
    bool is_needed_ = false;
    abi::AuditArguments arguments_{};
  };

 private:
  struct Entries {
    Kernel seal, audit;
  };
  int fingerprint_parts(const runtime::Problem& problem) const;
  /// Whether plans hold verdicts. All programs that share a plan agree on that.
  bool has_verdicts() const { return (program_.mask.uses() & ir::uses_memory) != 0; }
  std::optional<DeviceSearch::Need> mask_search_for(const runtime::Problem& problem) const;

  const DeviceProgram& program_;
  std::vector<std::size_t> tensors_;
  DeviceSearch mask_search_, score_search_;
  std::vector<abi::u32> row_subjects_;
  bool rows_differ_by_sequence_ = false;
  bool keeps_all_;
  Deferred<Entries> entries_;
};

}  // namespace maskl::cuda
