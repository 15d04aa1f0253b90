// The forward pass. One thread takes a row of tiles from start to end, so no result depends on the number of threads.
#pragma once

#include "backends/cpu/tile.hpp"

namespace maskl::cpu {

void run_forward(const Pass& call, int threads);

}  // namespace maskl::cpu
