// What a planner needs, besides the struct Mask, to read a mask's tables of bytes in wide loads.
#pragma once

#include <string>

#include "backends/cuda/codegen/program_data.hpp"

namespace maskl::cuda {

/// Declares the type Bytes, a ByteMask of kernels/plan/byte_mask.cuh. Empty if the mask would gain nothing.
std::string emit_byte_mask(const ProgramData& mask, bool transposed);

}  // namespace maskl::cuda
