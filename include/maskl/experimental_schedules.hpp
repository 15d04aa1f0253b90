// How calls are scheduled on a GPU. These names may change in any release.
#pragma once

#include <string>

#include "maskl/export.h"

namespace maskl::experimental {

/// For tests and benchmarks: makes every later call in this process prefer the kernels whose names hold one of the
/// comma-separated words, and with the word "split" split whatever it can. Empty ends that. Plans made before must not
/// be used after.
MASKL_API void force_schedule(const std::string& words);

}  // namespace maskl::experimental
