// A program as the kernel families see it, for one KernelKey and one GPU. Nothing here needs that GPU to be present.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "backends/cuda/codegen/formats.hpp"
#include "backends/cuda/codegen/program_data.hpp"
#include "backends/cuda/driver/deferred.hpp"
#include "backends/cuda/driver/target.hpp"
#include "backends/cuda/plan/planner.hpp"
#include "compiler/schedule/form.hpp"
#include "compiler/schedule/tables.hpp"
#include "runtime/kernel_key.hpp"
#include "runtime/recent_values.hpp"

namespace maskl::cuda {

/// It refers to the optimised program, and its kernels refer to it.
struct DeviceProgram {
  DeviceProgram(const passes::Optimised& program, const runtime::KernelKey& key, Target chosen);

  const passes::Optimised& optimised;
  Device device;
  Target target;
  Formats formats;
  ProgramData mask;
  ProgramData score;
  std::optional<ProgramData> derived_score;  ///< When the program has derivatives.
  MaskTraits traits;
  schedule::MaskForm form;
  std::optional<schedule::TileRead> table_tile;  ///< Of the score.
  /// For the families that run from a plan of tiles.
  Deferred<Planner> planner, transposed_planner;

  /// Scores share plans, so this may change a kernel's insides but never its proposals or its plan.
  bool has_pair_code() const { return formats.dropout || !score.is_identity(); }
  /// As MaskForm::window_keys, but also by a call's scalars. A plan outlives their values, so it must not depend on
  /// this.
  std::int64_t window_keys(std::span<const Value* const> arguments) const;

 private:
  runtime::RecentValues<std::int64_t> windows_;
};

}  // namespace maskl::cuda
