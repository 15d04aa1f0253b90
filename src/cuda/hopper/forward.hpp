// The Hopper forward kernel: its source, and its launch.
#pragma once

#include <string>

#include "cuda/hopper/config.hpp"
#include "cuda/hopper/work.hpp"

namespace maskl::cuda {

class HopperForward {
 public:
  static std::string source(const ForwardConfig& config, const ProgramData& mask, const ProgramData& score);

  /// Its part of a plan.
  static abi::Plan lay_out(const ForwardConfig& config, const abi::Batch& batch, const MaskTraits& mask,
                           Carver& memory);

  HopperForward(ForwardConfig config, const Module& module, const Gpu& gpu);

  void launch(const abi::Plan& plan, const runtime::Operands& operands, const Bindings& bindings,
              TicketCounter counter) const;

 private:
  ForwardConfig config_;
  const Gpu& gpu_;

  Kernel kernel_;
};

}  // namespace maskl::cuda
