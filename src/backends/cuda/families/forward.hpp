// The forward kernel of either family, for sequences of many queries: its source, its plan, and its launch.
#pragma once

#include <string>

#include "backends/cuda/families/attention_module.hpp"
#include "backends/cuda/families/work.hpp"
#include "backends/cuda/plan/plan_layout.hpp"

namespace maskl::cuda {

class Forward {
 public:
  static std::string source(const KernelConfig& config, const ProgramData& mask, const ProgramData& score);

  /// Its part of a plan.
  static abi::Plan lay_out(const KernelConfig& config, const abi::Batch& batch, const MaskTraits& mask, Carver& memory);

  Forward(const KernelConfig& config, const Module& module, const Gpu& gpu);

  /// Only Hopper's blocks, which stay on their SMs, draw from `counter`.
  void launch(const abi::Plan& plan, const runtime::Operands& operands, const Bindings& bindings,
              TicketCounter counter) const;

 private:
  void add_tensor_maps(abi::ForwardArguments& arguments, const runtime::Operands& operands) const;

  const KernelConfig& config_;
  const Gpu& gpu_;
  Kernel kernel_;
};

}  // namespace maskl::cuda
