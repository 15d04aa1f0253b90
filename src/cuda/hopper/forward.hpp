// The Hopper forward kernel: its source, and its launch.
#pragma once

#include <string>

#include "cuda/hopper/config.hpp"

namespace maskl::cuda {

class HopperForward {
 public:
  static std::string source(const ForwardConfig& config, const ProgramData& mask, const ProgramData& score);

  /// The index of the stream's ticket counter, or -1 if a launch on it needs a counter in its workspace: a captured
  /// launch may be replayed on any stream.
  static int counter_index(CUstream stream);

  HopperForward(ForwardConfig config, const Module& module, const Gpu& gpu);

  /// `counter` is used, and cleared first, when `counter_index` is -1.
  void launch(const abi::Plan& plan, const runtime::Operands& operands, const Bindings& bindings, int counter_index,
              abi::u32* counter) const;

 private:
  ForwardConfig config_;
  const Gpu& gpu_;

  Kernel kernel_;
};

}  // namespace maskl::cuda
