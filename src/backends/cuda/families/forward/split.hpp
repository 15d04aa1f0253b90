// Split-KV for the tiled forward kernels. The host only allows it, and gives it room. The plan decides.
#pragma once

#include <string>

#include "abi/forward.h"
#include "backends/cuda/families/family.hpp"
#include "backends/cuda/families/tiles.hpp"

namespace maskl::cuda {

class SplitKv {
 public:
  SplitKv(const DeviceProgram& program, const Tiles& tiles);

  /// Makes a part split where that would be faster, or where only the device can tell. `work` is the part's unsplit.
  void consider(const runtime::Problem& problem, const schedule::Work& work, schedule::Part& part) const;
  const DeferredModule& module() const { return kernels_; }

  static abi::Splits lay_out(const abi::Grid& grid, const schedule::Part& part, Carver& plan);
  abi::Partials lay_out_partials(const Assignment& work, Carver& workspace) const;

  /// Follows the planner's launch.
  void cut_rows(const Assignment& work, const abi::Plan& plan, double step_microseconds, CUstream stream) const;
  /// Follows the forward kernel's.
  void combine(const abi::ForwardArguments& arguments, CUstream stream) const;

 private:
  struct Kernels {
    Kernel cut_rows, combine;
  };

  std::string source() const;
  std::int64_t copies_of(const abi::Batch& batch, const schedule::Part& part) const;
  bool may_hide_long_rows(const runtime::Problem& problem, double items, double longest_possible) const;
  double part_microseconds(const abi::Batch& batch, const schedule::Part& part) const;
  int blocks() const { return program_.target.multiprocessors * tiles_.resident_blocks / tiles_.value_parts; }

  const DeviceProgram& program_;
  const Tiles& tiles_;
  Deferred<Kernels> kernels_;
};

}  // namespace maskl::cuda
