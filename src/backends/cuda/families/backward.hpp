// The backward kernels of either family: their source, their memory, and their launch.
#pragma once

#include <string>

#include "backends/cuda/families/attention_module.hpp"
#include "backends/cuda/families/work.hpp"
#include "backends/cuda/plan/planner.hpp"

namespace maskl::cuda {

class Backward {
 public:
  /// `score` has derivatives.
  static std::string source(const KernelConfig& config, const ProgramData& mask, const ProgramData& score);
  /// The linear passes around it. They compile beside it, and all masks share them.
  static std::string passes_source(const KernelConfig& config, const ProgramData& score);

  /// Its part of a plan, which a transposed Planner fills.
  static abi::Plan lay_out(const KernelConfig& config, const abi::Batch& batch, const MaskTraits& mask, Carver& memory);
  /// Arguments with their sums and statistics in `workspace`. launch() fills in the rest.
  static abi::BackwardArguments lay_out_workspace(const KernelConfig& config, const abi::Batch& batch,
                                                  bool deterministic, Carver& workspace);

  Backward(const KernelConfig& config, const Module& module, const Module& passes, const ProgramData& score,
           const Gpu& gpu);

  /// Without a plan there is no query, and every gradient is zero.
  void launch(abi::BackwardArguments& arguments, const abi::Plan* plan, const runtime::Operands& operands,
              const runtime::GradientOperands& gradients, const Bindings& bindings, TicketCounter counter) const;

 private:
  void launch_main(abi::BackwardArguments& arguments, const abi::Plan& plan, const runtime::Operands& operands,
                   const runtime::GradientOperands& gradients, const Bindings& bindings, TicketCounter counter) const;
  void add_tensor_maps(abi::BackwardArguments& arguments, const runtime::Operands& operands,
                       const runtime::GradientOperands& gradients) const;
  void clear_unused(const abi::BackwardArguments& arguments, const runtime::Operands& operands, CUstream stream) const;

  const KernelConfig& config_;
  const Gpu& gpu_;
  TableKernels score_tables_;
  Kernel statistics_, backward_, finish_dq_, sink_gradients_, clear_unused_;
};

}  // namespace maskl::cuda
