// A mask as the conditions that `&&`, `||` and `!` join, for kernels/plan/factors.cuh.
#pragma once

#include <string>

#include "backends/cuda/codegen/program_data.hpp"

namespace maskl::cuda {

/// Declares `Factors`, after `Mask`. Empty if the mask is too large for that, or compares reals.
std::string emit_factors(const ProgramData& mask, bool transposed);

}  // namespace maskl::cuda
