// The source of the modules that seal plans and audit calls.
#pragma once

#include <string>
#include <vector>

#include "backends/cuda/families/device_program.hpp"

namespace maskl::cuda {

/// A Segment for each row that a program searches. The mask's are numbered first, and then the score's.
struct SearchedRows {
  explicit SearchedRows(const ProgramData& program);

  std::vector<ir::Id> segments;
  bool differ_by_sequence = false;
  bool differ_by_head = false;
};

/// The tensors that a mask reads, which its fingerprint covers.
std::vector<std::size_t> tensors_of(const ProgramData& mask);

/// maskl_seal and maskl_audit, or for a program with derivatives the latter alone.
std::string audit_source(const DeviceProgram& program);

/// maskl_verdicts, which serves every program.
std::string verdicts_source();

}  // namespace maskl::cuda
