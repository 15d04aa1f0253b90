// A call's schedule in words. It needs no GPU.
#pragma once

#include <string>

#include "compiler/passes/pipeline.hpp"
#include "maskl/experimental_schedules.hpp"
#include "runtime/call.hpp"
#include "runtime/kernel_key.hpp"

namespace maskl::cuda {

experimental::Explanation explain(const passes::Optimised& program, const runtime::KernelKey& key,
                                  const std::string& arch, const runtime::Problem& problem);

}  // namespace maskl::cuda
