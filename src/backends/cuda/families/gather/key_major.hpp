// The forward kernel for lists of long runs that few rows share, as MoBA's are: each run gathers its rows.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "backends/cuda/families/gather/inverter.hpp"
#include "backends/cuda/families/gather/list_planner.hpp"
#include "backends/cuda/families/tiles.hpp"

namespace maskl::cuda {

class KeyMajor final : public ForwardKernel {
 public:
  static bool suits(const DeviceProgram& program, const ListPlanner& planner, const Tiles& tiles);

  /// Tiles with producer warps are those of Hopper's kernels. The step is one block's, while its SM holds all the
  /// blocks that it can.
  KeyMajor(const DeviceProgram& program, std::shared_ptr<const ListPlanner> planner, const Tiles& tiles,
           double step_microseconds);

  std::optional<schedule::Part> propose(const runtime::Problem& problem, schedule::QueryCounts queries) const override;
  void add_plan_modules(const schedule::Part* part, ModuleList& modules) const override;
  void add_launch_modules(const Assignment* work, ModuleList& modules) const override;
  void reserve_plan(const Assignment& work, Carver& plan) const override;
  void plan(const Assignment& work, Carver& plan, const Bindings& bindings) const override;
  void reserve_workspace(const Assignment& work, Carver& workspace) const override;
  void launch(const Assignment& work, Carver& plan, Carver& workspace, const runtime::Operands& operands,
              const Bindings& bindings) const override;

 private:
  struct Kernels {
    Kernel runs, remainders;
  };

  bool is_hopper() const { return tiles_.producer_warps > 0; }
  std::string entry(const char* name) const;
  std::string source() const;
  int most_runs() const;
  abi::ListPlan slots_of(const Assignment& work) const;
  Inverter::Shape shape_of(const schedule::Part& part) const;
  void take_workspace(const Assignment& work, Carver& workspace, abi::KeyMajorArguments& arguments) const;

  const DeviceProgram& program_;
  const std::shared_ptr<const ListPlanner> planner_;
  const Tiles tiles_;
  const double step_microseconds_;
  const int run_keys_;
  Inverter inverter_;
  Deferred<Kernels> kernels_;
};

}  // namespace maskl::cuda
