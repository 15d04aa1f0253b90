#pragma once

#include <memory>

#include "compiler/passes/pipeline.hpp"
#include "runtime/backend.hpp"

namespace maskl::cpu {

/// The same kernels, which first refuse bad lengths, pages and reads, and plans whose tensors have changed.
std::unique_ptr<runtime::Kernels> audited(std::unique_ptr<runtime::Kernels> kernels, passes::Optimised program,
                                          const runtime::KernelKey& kernel_key);

}  // namespace maskl::cpu
