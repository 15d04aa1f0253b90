// A score's table of pairs reaches a tile quickly only if its rows of keys are contiguous and aligned. Where it repays
// the copy, a call reads one that is laid out so.
#pragma once

#include <array>
#include <cstddef>
#include <string>

#include "abi/table_copy.h"
#include "backends/cuda/families/device_program.hpp"
#include "compiler/schedule/schedule.hpp"
#include "runtime/backend.hpp"

namespace maskl::cuda {

/// For one call.
class TableCopy {
 public:
  /// The module of the kernel that copies, and that kernel.
  static std::string source();
  static Kernel kernel_in(const Module& module, const Gpu& /*gpu*/) { return module.kernel("maskl_copy_table"); }

  TableCopy(const DeviceProgram& program, const runtime::Problem& given);
  TableCopy(const TableCopy&) = delete;
  TableCopy& operator=(const TableCopy&) = delete;

  /// False if there is no such table, or a copy would be no better.
  bool is_possible() const { return bytes_ > 0; }
  /// The call with the copy in the table's place.
  const runtime::Problem& problem() const { return problem_; }
  /// Of a part that was proposed for problem().
  bool is_repaid(const schedule::Part& part, bool is_backward) const;
  /// False if the call may not allocate.
  bool take_memory(runtime::Scratch& scratch);
  void launch(const Kernel& kernel, CUstream stream) const;

 private:
  void lay_out(const Tensor& table, schedule::TileAxes axes);

  runtime::Problem problem_;
  std::array<const Value*, ir::max_parameters> values_;
  Value copy_;
  abi::TableCopyArguments arguments_;
  std::size_t bytes_ = 0;
};

}  // namespace maskl::cuda
