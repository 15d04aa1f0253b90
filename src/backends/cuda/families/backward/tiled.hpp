// What the backward kernels share that run from a transposed plan of tiles, and the linear passes around them.
#pragma once

#include <string>
#include <string_view>

#include "backends/cuda/families/family.hpp"
#include "backends/cuda/families/tiles.hpp"

namespace maskl::cuda {

class TiledBackward : public BackwardKernel {
 public:
  /// `include` has the family's backward_kernel().
  TiledBackward(const DeviceProgram& program, const Tiles& tiles, std::string_view title, std::string_view include);

  std::optional<schedule::Part> propose(const runtime::Problem& problem, schedule::QueryCounts queries) const override;
  void add_plan_modules(const schedule::Part* part, ModuleList& modules) const override;
  void add_launch_modules(const schedule::Part* part, ModuleList& modules) const override;
  void reserve_plan(const Assignment& work, Carver& plan) const override { lay_out(work.problem.batch, plan); }
  void plan(const Assignment& work, Carver& plan, const Bindings& bindings) const override;
  void reserve_workspace(const Assignment& work, bool deterministic, Carver& workspace) const override;
  void launch(const Assignment& work, Carver* plan, Carver& workspace, const Tensors& tensors,
              const Bindings& bindings) const override;

 protected:
  /// Completes the arguments, and returns how many blocks to launch: by default, one for each item.
  virtual std::int64_t complete(abi::BackwardArguments& arguments, const Tensors& tensors) const;
  virtual bool draws_tickets() const { return false; }

  const DeviceProgram& program_;
  const Tiles tiles_;

 private:
  struct Main {
    Kernel backward, residues;
    TableKernels score_tables;
  };
  struct Passes {
    Kernel statistics, finish_dq, sink_gradients, clear_unused;
  };

  bool has_score() const { return !program_.score.is_identity(); }
  std::string config() const;
  std::string source(std::string_view include) const;
  std::string passes_source() const;
  std::int64_t cached_queries(const abi::Batch& batch) const;
  abi::Plan lay_out(const abi::Batch& batch, Carver& memory) const;
  abi::BackwardArguments lay_out_workspace(const abi::Batch& batch, bool deterministic, Carver& workspace) const;
  void launch_main(abi::BackwardArguments& arguments, const abi::Plan& plan, const Tensors& tensors,
                   const Bindings& bindings) const;
  void clear_unused(const abi::BackwardArguments& arguments, const runtime::Operands& operands, CUstream stream) const;

  Deferred<Main> main_;
  Deferred<Passes> passes_;  ///< They compile beside it, and all masks share them.
};

}  // namespace maskl::cuda
