// A forward kernel that gathers its keys from lists. Its rows are the heads and queries that share one (query-major).
#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "backends/cuda/families/gather/list_planner.hpp"
#include "backends/cuda/families/tiles.hpp"

namespace maskl::cuda {

class Gathering final : public ForwardKernel {
 public:
  struct Design {
    std::string_view title;
    std::string_view include;
    const char* entry;
    bool is_persistent;
    /// Of one block, while its SM holds all the blocks that it can.
    double step_microseconds;
    int opening_steps;  ///< What starting on a list costs.
    /// Under batch_invariant no cost may decide. Then the one kernel that has this takes all that it can.
    bool is_invariant_choice;
    bool is_team = false;  ///< Its warps share out the steps of a whole list, for decoding.
  };

  Gathering(const DeviceProgram& program, std::shared_ptr<const ListPlanner> planner, const Tiles& tiles,
            const Design& design);

  std::optional<schedule::Part> propose(const runtime::Problem& problem, schedule::QueryCounts queries) const override;
  bool reads_scaled_rows() const override { return true; }
  bool reads_query_tails() const override { return design_.is_persistent; }
  void add_plan_modules(const schedule::Part* part, ModuleList& modules) const override;
  void add_launch_modules(const Assignment* work, ModuleList& modules) const override;
  void reserve_plan(const Assignment& work, Carver& plan) const override;
  void plan(const Assignment& work, Carver& plan, const Bindings& bindings) const override;
  void reserve_workspace(const Assignment& work, Carver& workspace) const override;
  void launch(const Assignment& work, Carver& plan, Carver& workspace, const runtime::Operands& operands,
              const Bindings& bindings) const override;

 private:
  struct Kernels {
    Kernel attend, combine;
  };

  std::string source() const;
  int resident_blocks() const;
  int row_tiles(const schedule::Part& part) const;
  double key_bytes() const;
  schedule::RowLengths steps_per_list(const runtime::Problem& problem, const schedule::Extents& extents) const;
  schedule::Estimate estimate(const runtime::Problem& problem, const schedule::Part& part) const;
  abi::Partials take_partials(const schedule::Part& part, Carver& workspace) const;

  const DeviceProgram& program_;
  const std::shared_ptr<const ListPlanner> planner_;
  const Tiles tiles_;
  const Design design_;
  Deferred<Kernels> kernels_;
};

}  // namespace maskl::cuda
