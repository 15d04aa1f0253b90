// The seam between the back end and its kernels. A family offers kernels for a program; each kernel proposes a part of
// a schedule for a call; and the chosen ones lay out, plan and launch their own parts.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "abi/backward.h"
#include "backends/cuda/families/device_program.hpp"
#include "backends/cuda/families/tickets.hpp"
#include "compiler/schedule/schedule.hpp"

namespace maskl::cuda {

/// One part of a call. A kernel takes its arrays from a Carver in the same order each time that it is given one.
struct Assignment {
  const runtime::Problem& problem;
  const schedule::Part& part;
};

/// What a kernel is launched with, besides the caller's tensors.
struct Bindings {
  const void* mask;   ///< Mask::Data
  const void* score;  ///< Score::Data; null while planning.
  CUstream stream;
  TicketCounter counter{};  ///< For kernels that draw tickets.
};

class AttentionKernel {
 public:
  explicit AttentionKernel(std::string name) : name_(std::move(name)) {}
  AttentionKernel(const AttentionKernel&) = delete;
  AttentionKernel& operator=(const AttentionKernel&) = delete;
  virtual ~AttentionKernel() = default;

  /// In a line of words.
  const std::string& name() const { return name_; }

  /// How it would run the sequences with so many queries, if it can. Each call asks, so this must be quick. Attentions
  /// that differ in score or dropout share plans, and must get the same answer.
  virtual std::optional<schedule::Part> propose(const runtime::Problem& problem,
                                                schedule::QueryCounts queries) const = 0;

  /// What plan() and launch() use, which is loaded before they are called: for one part, or with null for any.
  virtual void add_plan_modules(const schedule::Part* part, ModuleList& modules) const = 0;
  virtual void add_launch_modules(const Assignment* work, ModuleList& modules) const = 0;

  /// Takes from `plan` what plan() fills.
  virtual void reserve_plan(const Assignment& work, Carver& plan) const = 0;
  virtual void plan(const Assignment& work, Carver& plan, const Bindings& bindings) const = 0;

 private:
  std::string name_;
};

class ForwardKernel : public AttentionKernel {
 public:
  using AttentionKernel::AttentionKernel;

  virtual bool draws_tickets() const { return false; }
  /// See Formats::has_scaled_rows.
  virtual bool reads_scaled_rows() const { return false; }
  /// Whether a query's columns past the values' dim may lie apart from the others.
  virtual bool reads_query_tails() const { return false; }
  /// Takes from `workspace` what launch() does.
  virtual void reserve_workspace(const Assignment& work, Carver& workspace) const = 0;
  virtual void launch(const Assignment& work, Carver& plan, Carver& workspace, const runtime::Operands& operands,
                      const Bindings& bindings) const = 0;
};

/// Its plan is made by the kernel of the same program without derivatives.
class BackwardKernel : public AttentionKernel {
 public:
  using AttentionKernel::AttentionKernel;

  struct Tensors {
    const runtime::Operands& operands;
    const runtime::GradientOperands& gradients;
    const abi::ExactSums& parameter_sums;
  };

  /// Those whose gradients launch() writes whole. It adds to the sums of the others.
  virtual passes::ParameterSet stored_parameters() const { return {}; }
  virtual void reserve_workspace(const Assignment& work, bool deterministic, Carver& workspace) const = 0;
  /// Without a plan there is no query, and every gradient is zero.
  virtual void launch(const Assignment& work, Carver* plan, Carver& workspace, const Tensors& tensors,
                      const Bindings& bindings) const = 0;
};

using ForwardKernels = std::vector<std::unique_ptr<ForwardKernel>>;
using BackwardKernels = std::vector<std::unique_ptr<BackwardKernel>>;

/// Each function adds the kernels that suit the program and its GPU to those of the earlier families. Null adds none.
struct KernelFamily {
  void (*add_forward)(const DeviceProgram& program, ForwardKernels& kernels);
  void (*add_backward)(const DeviceProgram& program, BackwardKernels& kernels);
  bool takes_ordered_rows = false;  ///< As abi/order.h has them.
};

}  // namespace maskl::cuda
