// Backward over a selection's lists. It plans in its workspace, so a forward pass pays nothing for it.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "backends/cuda/families/gather/inverter.hpp"
#include "backends/cuda/families/gather/list_planner.hpp"
#include "backends/cuda/families/tiles.hpp"

namespace maskl::cuda {

/// Its sums are added in any order. So a deterministic call goes to the cheapest of the `tiled` kernels, with a plan
/// that is made on the spot.
class ListBackward final : public BackwardKernel {
 public:
  static std::optional<Tiles> tiles_for(const DeviceProgram& program, const ListPlanner& planner, bool is_key_major);

  ListBackward(const DeviceProgram& program, std::shared_ptr<const ListPlanner> planner, const Tiles& tiles,
               bool is_key_major, std::vector<const BackwardKernel*> tiled);

  std::optional<schedule::Part> propose(const runtime::Problem& problem, schedule::QueryCounts queries) const override;
  void add_plan_modules(const schedule::Part* /*part*/, ModuleList& /*modules*/) const override {}
  void add_launch_modules(const schedule::Part* part, ModuleList& modules) const override;
  void reserve_plan(const Assignment& /*work*/, Carver& /*plan*/) const override {}
  void plan(const Assignment& /*work*/, Carver& /*plan*/, const Bindings& /*bindings*/) const override {}
  void reserve_workspace(const Assignment& work, bool deterministic, Carver& workspace) const override;
  void launch(const Assignment& work, Carver* plan, Carver& workspace, const Tensors& tensors,
              const Bindings& bindings) const override;

 private:
  struct Kernels {
    Kernel statistics, backward, finish;
    TableKernels score_tables;
    const Gpu* gpu;
  };
  struct Workspace {
    ListPlanner::Layout layout;
    abi::ListBackwardArguments arguments;
    std::size_t cleared_bytes;  ///< From the tickets on.
  };
  struct Fallback {
    const BackwardKernel* kernel;
    schedule::Part part;
  };

  const char* entry() const { return inverter_ ? "scatter_rows" : "scatter_keys"; }
  std::string source() const;
  Inverter::Shape shape_of(const Assignment& work) const;
  schedule::Estimate estimate(const Assignment& work) const;
  Workspace lay_out(const Assignment& work, Carver& memory) const;
  Fallback fallback_for(const Assignment& work) const;
  void launch_fallback(const Assignment& work, Carver& workspace, const Tensors& tensors,
                       const Bindings& bindings) const;
  void finish(const abi::RowSums& sums, const runtime::Rows& tensor, int dim, float factor, CUstream stream) const;

  const DeviceProgram& program_;
  const std::shared_ptr<const ListPlanner> planner_;
  const Tiles tiles_;
  const std::vector<const BackwardKernel*> tiled_;
  const int run_keys_;
  std::optional<Inverter> inverter_;  ///< If it is key-major.
  Deferred<Kernels> kernels_;
};

}  // namespace maskl::cuda
