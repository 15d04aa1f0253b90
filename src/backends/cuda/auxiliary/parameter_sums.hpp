// Where kernels add up the gradients of a score's parameters: in the caller's tensors if those are f32, and else in the
// workspace, as they do exactly in the deterministic mode. A gradient that a kernel stores whole needs none of it.
#pragma once

#include <array>
#include <span>
#include <string>

#include "abi/tables.h"
#include "backends/cuda/codegen/program_data.hpp"
#include "backends/cuda/driver/module.hpp"

namespace maskl::cuda {

class ParameterSums {
 public:
  /// The kernel that rounds sums into a gradient: its entry, a module of that alone, and the kernel in a module.
  static std::string entry();
  static std::string source();
  static Kernel kernel_in(const Module& module, const Gpu& /*gpu*/) { return module.kernel("maskl_round_sums"); }
  static void round(const Kernel& rounding, abi::RoundingArguments sums, const runtime::ParameterGradient& gradient,
                    CUstream stream);
  /// Whether finish() can need that kernel.
  static bool may_round(const ProgramData& score, bool deterministic);

  /// What it takes of the workspace does not depend on the gradients' types, which a query is not told.
  ParameterSums(const ProgramData& score, const passes::ParameterSet& stored, const runtime::Problem& problem,
                const runtime::GradientOperands& gradients, Carver& workspace);

  /// By parameter.
  std::span<float* const> addresses() const { return addresses_; }
  const abi::ExactSums& exact() const { return exact_; }

  /// What comes before the backward kernel, and after it.
  void clear(CUstream stream) const;
  void finish(const Kernel& rounding, CUstream stream) const;

 private:
  std::int64_t elements_of(std::size_t parameter) const;

  const runtime::Problem& problem_;
  const runtime::GradientOperands& gradients_;
  const passes::ParameterSet stored_;
  passes::ParameterSet in_workspace_;
  std::array<float*, ir::max_parameters> addresses_{};
  abi::ExactSums exact_{};  ///< The sums in the workspace.
};

}  // namespace maskl::cuda
