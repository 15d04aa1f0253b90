// The kernels that fill a program's tables and build a mask's plan.
#pragma once

#include <string>

#include "backends/cuda/codegen/program_data.hpp"
#include "backends/cuda/driver/module.hpp"
#include "backends/cuda/plan/plan_layout.hpp"

namespace maskl::cuda {

/// A program's linear passes, which live in the module of the kernels that need them.
class TableKernels {
 public:
  /// Their entry points, for the generated struct called `program`.
  static std::string entries(const ProgramData& data, const char* program);

  /// A module of these alone, for a score.
  static std::string source(const ProgramData& score);

  TableKernels(const Module& module, const ProgramData& data);

  bool visits_tokens() const { return visits_tokens_; }
  /// Of a plan, a program without summaries needs the grid alone.
  void launch(const abi::Plan& plan, const void* data, CUstream stream) const;
  /// For a score, whose tables belong to one call.
  void launch(const abi::Batch& batch, const void* data, CUstream stream) const;

 private:
  ir::Uses uses_;
  int count_tables_;
  bool visits_tokens_;
  Kernel count_, summarise_;
};

MaskTraits traits_of(const ProgramData& mask);

class Planner {
 public:
  /// A `transposed` planner takes a batch whose queries and keys are swapped.
  static std::string source(const ProgramData& mask, bool transposed = false);

  Planner(const Module& module, const ProgramData& mask, const Gpu& gpu);

  void launch(const abi::Plan& plan, const void* mask_data, CUstream stream) const;

 private:
  const Gpu& gpu_;
  Module module_;
  TableKernels tables_;
  Kernel classify_, settle_;
};

}  // namespace maskl::cuda
