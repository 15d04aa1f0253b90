// What the forward kernels share that run from a plan of tiles: their proposal, their plan and their arguments.
#pragma once

#include <string>
#include <string_view>

#include "abi/forward.h"
#include "backends/cuda/families/family.hpp"
#include "backends/cuda/families/forward/split.hpp"
#include "backends/cuda/families/tiles.hpp"

namespace maskl::cuda {

class TiledForward : public ForwardKernel {
 public:
  /// The same kernel, with room for tiles of the score's table.
  struct WithTableTile {
    Tiles tiles;
    std::string config;
  };

  /// What sets one family's kernel apart.
  struct Design {
    std::string_view title;
    std::string_view include;
    std::string config{};                         ///< The members of Config that it alone has.
    int plan_keys;                                ///< In one tile of its plan.
    double step_microseconds, item_microseconds;  ///< As schedule::Work has them, for a tile of the plan.
    bool spares_warps = false;                    ///< The heads that share a tile need not divide its warps.
    bool serves_invariance = true;  ///< With batch_invariant one kernel takes every shape, so that tiles never differ.
    std::optional<WithTableTile> with_table_tile{};
  };

  TiledForward(const DeviceProgram& program, const Tiles& tiles, Design design);

  std::optional<schedule::Part> propose(const runtime::Problem& problem, schedule::QueryCounts queries) const override;
  void add_plan_modules(const schedule::Part* part, ModuleList& modules) const override;
  void add_launch_modules(const Assignment* work, ModuleList& modules) const override;
  void reserve_plan(const Assignment& work, Carver& plan) const override { lay_out(work, plan); }
  void plan(const Assignment& work, Carver& plan, const Bindings& bindings) const override;
  void reserve_workspace(const Assignment& work, Carver& workspace) const override;
  void launch(const Assignment& work, Carver& plan, Carver& workspace, const runtime::Operands& operands,
              const Bindings& bindings) const override;

 protected:
  /// Adds what this family alone needs.
  virtual void complete(const Assignment& /*work*/, abi::ForwardArguments& /*arguments*/,
                        const runtime::Operands& /*operands*/) const {}

  const DeviceProgram& program_;
  const Tiles tiles_;

 private:
  Deferred<Kernel> module_of(bool loads_table_tile) const;
  std::int64_t cached_keys() const;
  int queries_per_head(int packed_heads) const;
  double idle_microseconds(const abi::Batch& batch, schedule::QueryCounts queries, schedule::TileShape tile,
                           int packed_heads) const;
  int packed_heads(const abi::Batch& batch, double queries) const;
  abi::Plan lay_out(const Assignment& work, Carver& memory) const;

  const Design design_;
  Deferred<Kernel> kernel_ = module_of(false), with_table_tile_ = module_of(true);
  SplitKv split_{program_, tiles_};
};

}  // namespace maskl::cuda
