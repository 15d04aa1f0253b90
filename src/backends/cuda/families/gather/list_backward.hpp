// Backward over a selection's lists. It plans in its workspace, so a forward pass pays nothing for it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "backends/cuda/families/gather/inverter.hpp"
#include "backends/cuda/families/gather/list_planner.hpp"
#include "backends/cuda/families/tiles.hpp"

namespace maskl::cuda {

/// Its sums are floats, added in any order. A deterministic call goes to a twin whose sums are exact.
class ListBackward final : public BackwardKernel {
 public:
  enum class Design : std::uint8_t { query_major, key_major, hopper_key_major };
  /// Nothing if that design does not suit the program.
  static std::optional<Tiles> tiles_for(const DeviceProgram& program, const ListPlanner& planner, Design design);

  ListBackward(const DeviceProgram& program, std::shared_ptr<const ListPlanner> planner, Design design,
               bool is_exact = false);

  std::optional<schedule::Part> propose(const runtime::Problem& problem, schedule::QueryCounts queries) const override;
  void add_plan_modules(const schedule::Part* /*part*/, ModuleList& /*modules*/) const override {}
  void add_launch_modules(const Assignment* work, ModuleList& modules) const override;
  void reserve_plan(const Assignment& /*work*/, Carver& /*plan*/) const override {}
  void plan(const Assignment& /*work*/, Carver& /*plan*/, const Bindings& /*bindings*/) const override {}
  void reserve_workspace(const Assignment& work, bool deterministic, Carver& workspace) const override;
  void launch(const Assignment& work, Carver* plan, Carver& workspace, const Tensors& tensors,
              const Bindings& bindings) const override;

 private:
  struct Kernels {
    Kernel statistics, backward, finish, sum_sinks, sort_runs;
    TableKernels score_tables;
    const Gpu* gpu;
  };
  struct Workspace {
    ListPlanner::Layout layout;
    abi::ListBackwardArguments arguments;
    std::size_t cleared_bytes;  ///< From the tickets on.
  };

  const char* entry() const;
  std::string source() const;
  Inverter::Shape shape_of(const Assignment& work) const;
  bool fits(const Assignment& work) const;
  schedule::Estimate estimate(const Assignment& work) const;
  void choose_passes(const Assignment& work, abi::ListBackwardArguments& arguments) const;
  Workspace lay_out(const Assignment& work, Carver& memory) const;
  void differentiate(abi::ListBackwardArguments arguments, const Bindings& bindings) const;
  void finish(const abi::RowSums& sums, const runtime::Rows& tensor, int dim, float factor, CUstream stream) const;

  const DeviceProgram& program_;
  const std::shared_ptr<const ListPlanner> planner_;
  const Design design_;
  const Tiles tiles_;
  const int run_keys_;
  std::optional<Inverter> inverter_;           ///< If it is key-major.
  std::unique_ptr<const ListBackward> exact_;  ///< Null in the twin itself.
  Deferred<Kernels> kernels_;
};

}  // namespace maskl::cuda
