// Looks for the bad reads that the host could not rule out, by planning a mask that keeps the pairs which have one.
#pragma once

#include <optional>

#include "abi/audit_launch.h"
#include "backends/cuda/driver/deferred.hpp"
#include "backends/cuda/plan/planner.hpp"
#include "runtime/read_search.hpp"

namespace maskl::cuda {

class DeviceSearch : public runtime::ReadSearch {
 public:
  DeviceSearch(const ir::Graph& graph, ir::Id mask, std::optional<ir::Id> score = {});

  void add_modules(ModuleList& modules) const { modules.insert(modules.end(), {&planner_, &verdicts_}); }
  /// Takes as much from `memory` as launch() can.
  void reserve(const runtime::Problem& problem, Carver& memory) const;
  void launch(const runtime::Problem& problem, const Need& need, Carver& memory, abi::Verdict* verdicts,
              CUstream stream) const;

 private:
  struct Compiled {
    explicit Compiled(const ir::Program& program);
    passes::Optimised optimised;
    ProgramData mask;
    MaskTraits traits;
  };
  const Compiled& compiled() const;
  abi::Plan lay_out(const runtime::Problem& problem, ir::Uses uses, Carver& memory) const;

  Lazy<Compiled> compiled_;
  Deferred<Planner> planner_;
  Deferred<Kernel> verdicts_;
};

}  // namespace maskl::cuda
