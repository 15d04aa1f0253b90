// The backward pass: one sweep along rows of tiles for dq, and one down columns for dk and dv. Each recomputes its
// tiles, so one thread owns each sum from start to end, and no result depends on the number of threads.
#pragma once

#include "backends/cpu/parameter_sums.hpp"
#include "backends/cpu/tile.hpp"

namespace maskl::cpu {

void run_backward(const Pass& call, const runtime::GradientOperands& gradients, const ParameterSums& sums, int threads);

}  // namespace maskl::cpu
