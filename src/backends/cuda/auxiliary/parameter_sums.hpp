// Where a backward kernel sums the gradients of a score's parameters: in the caller's tensors, or for the deterministic
// mode exactly, in the workspace.
#pragma once

#include <array>
#include <string>

#include "abi/backward.h"
#include "backends/cuda/codegen/program_data.hpp"
#include "backends/cuda/driver/module.hpp"

namespace maskl::cuda {

class ParameterSums {
 public:
  /// The module of the kernel that rounds exact sums, and that kernel.
  static std::string source();
  static Kernel kernel_in(const Module& module, const Gpu& /*gpu*/) { return module.kernel("maskl_round_sums"); }

  ParameterSums(const ProgramData& score, const runtime::Problem& problem, const runtime::GradientOperands& gradients,
                Carver& workspace);

  /// By parameter.
  std::span<float* const> addresses() const { return addresses_; }
  const abi::ExactSums& exact() const { return exact_; }

  bool needs_rounding() const { return exact_count_ > 0; }

  /// What comes before the backward kernel, and if it is needed after it.
  void clear(CUstream stream) const;
  void finish(const Kernel& rounding, CUstream stream) const;

 private:
  std::int64_t elements_of(std::size_t parameter) const;

  const ProgramData& score_;
  const runtime::Problem& problem_;
  const runtime::GradientOperands& gradients_;
  std::array<float*, ir::max_parameters> addresses_;
  abi::ExactSums exact_{};
  std::int64_t exact_count_ = 0;
};

}  // namespace maskl::cuda
