// The kernels that fill a program's tables and build a mask's plan.
#pragma once

#include <string>

#include "cuda/plan_layout.hpp"
#include "cuda/platform/module.hpp"
#include "cuda/program_data.hpp"

namespace maskl::cuda {

/// A program's linear passes, which live in the module of the kernels that need them.
class TableKernels {
 public:
  /// Their entry points, for the generated struct called `program`.
  static std::string entries(const ProgramData& data, const char* program, bool has_summaries);

  TableKernels(const Module& module, const ProgramData& data, bool has_summaries);

  bool visits_tokens() const { return visits_tokens_; }
  /// Of a plan, a program without summaries needs the grid alone.
  void launch(const abi::Plan& plan, const void* data, CUstream stream) const;

 private:
  int count_tables_;
  bool visits_tokens_;
  Kernel count_, summarise_;
};

MaskTraits traits_of(const ProgramData& mask, const passes::TileBounds& bounds);

class Planner {
 public:
  static std::string source(const ProgramData& mask, const passes::TileBounds& bounds);

  /// Compiles and loads. A context of the GPU must be current.
  Planner(const ProgramData& mask, const passes::TileBounds& bounds, const Gpu& gpu);

  void launch(const abi::Plan& plan, const void* mask_data, CUstream stream) const;

 private:
  const Gpu& gpu_;
  Module module_;
  TableKernels tables_;
  Kernel classify_, settle_;
};

}  // namespace maskl::cuda
