// The CPU back end, as the API sees it. A build without LLVM gets absent.cpp's version of it.
#pragma once

#include <memory>
#include <string>

#include "compiler/passes/pipeline.hpp"
#include "maskl/experimental.hpp"
#include "runtime/backend.hpp"

namespace maskl::cpu {

const runtime::Backend& backend();

std::unique_ptr<runtime::Kernels> make_kernels(const passes::Optimised& program, const runtime::KernelKey& kernel_key);
/// For a lowered program without a score.
std::unique_ptr<runtime::BlockMasker> make_block_masker(const ir::Program& mask);

/// The optimised LLVM IR of the program's functions, for this machine.
std::string emit(const passes::Optimised& program);

experimental::Finding find_llvm();

}  // namespace maskl::cpu
