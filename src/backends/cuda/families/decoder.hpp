// The kernels for sequences of a few queries: their source, their memory, and their launch.
#pragma once

#include <string>

#include "abi/launch.h"
#include "backends/cuda/driver/carver.hpp"
#include "backends/cuda/families/attention_module.hpp"

namespace maskl::cuda {

class Decoder {
 public:
  /// The module also holds the passes that come before either forward kernel.
  static std::string source(const KernelConfig& config, const ProgramData& mask, const ProgramData& score);

  /// The decoder's part of a plan.
  static abi::DecodeList lay_out_list(const abi::Batch& batch, Carver& plan);
  /// Arguments that say how the work is split, with partial results in `workspace`. launch() fills in the rest.
  static abi::DecodeArguments split(const KernelConfig& config, const Gpu& gpu, const runtime::Problem& problem,
                                    Carver& workspace);

  Decoder(const KernelConfig& config, const Module& module);

  /// Follows the planner's launch for `tiles`.
  void list_tiles(const abi::Plan& tiles, const abi::DecodeList& list, CUstream stream) const;
  void launch(abi::DecodeArguments arguments, const abi::DecodeList& list, const runtime::Operands& operands,
              const Bindings& bindings) const;

 private:
  const Tiles& tiles_;
  int value_dim_;
  Kernel list_, decode_, combine_;
};

}  // namespace maskl::cuda
