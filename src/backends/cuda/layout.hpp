// What one program's plans and workspaces hold, and where. Nothing here needs a kernel to be compiled.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "backends/cuda/families/attention_module.hpp"

#include "backends/cuda/auxiliary/parameter_sums.hpp"
#include "backends/cuda/plan/plan_layout.hpp"

namespace maskl::cuda {

/// A program as the kernels of one signature see it. It refers to `program`.
struct DeviceProgram {
  Signature signature;
  Target target;
  Formats formats;
  ProgramData mask;
  ProgramData score;
  std::optional<ProgramData> derived_score;  ///< When the program has derivatives.
  MaskTraits traits;
  KernelConfig forward, decode;

  DeviceProgram(const passes::Optimised& program, const Signature& given, Target chosen);

  /// Throws `unsupported` if no backward kernel fits, which does not keep the forward ones from running.
  const KernelConfig& backward() const;

 private:
  std::optional<KernelConfig> backward_;
};

/// Each sequence goes to the forward kernel that suits its number of queries. Where only the device knows those, both
/// run.
struct PlanParts {
  std::optional<abi::Plan> prefill, decode, backward;
  abi::DecodeList list{};
  std::size_t bytes = 0;

  /// Of a plan at `address`, or with null only its size. Writes the mask's Data to `mask_words`.
  PlanParts(const DeviceProgram& program, const runtime::Problem& problem, const void* address,
            std::vector<std::uint64_t>& mask_words);
};

struct ForwardWorkspace {
  abi::u32* counter = nullptr;
  abi::DecodeArguments decode{};
  std::size_t bytes = 0;

  ForwardWorkspace(const DeviceProgram& program, const Gpu& gpu, const runtime::Problem& problem, void* address,
                   std::vector<std::uint64_t>& score_words);
};

struct BackwardWorkspace {
  abi::u32* counter = nullptr;
  abi::BackwardArguments arguments{};
  std::optional<ParameterSums> parameter_sums;
  std::size_t bytes = 0;

  BackwardWorkspace(const DeviceProgram& program, const runtime::Problem& problem,
                    const runtime::GradientOperands& gradients, void* address, std::vector<std::uint64_t>& score_words);
};

}  // namespace maskl::cuda
