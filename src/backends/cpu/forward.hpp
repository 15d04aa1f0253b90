// The forward pass. A row's keys are cut into spans at fixed places, and the spans' results are merged in order. Where
// rows are too few for the threads, each span is a task (split-KV). Either way the arithmetic is the same, so no result
// depends on the number of threads or on the rest of the batch.
#pragma once

#include "backends/cpu/tile.hpp"

namespace maskl::cpu {

void run_forward(const Pass& call, int threads);

}  // namespace maskl::cpu
