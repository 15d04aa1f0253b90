// The CUDA back end, as the API sees it. The driver and NVRTC are loaded at first use.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "compiler/passes/pipeline.hpp"
#include "maskl/experimental.hpp"
#include "runtime/backend.hpp"

namespace maskl::cuda {

const runtime::Backend& backend();

/// A KernelKey that no kernel serves is an `unsupported` error.
std::unique_ptr<runtime::Kernels> make_kernels(passes::Optimised program, const runtime::KernelKey& key);
std::unique_ptr<runtime::BlockMasker> make_block_masker(passes::Optimised program, Device device);

/// The source of every module that the result of make_kernels() can load, which is what a bundle holds: with
/// derivatives in the program, for backward(); else for forward() and plan(), and if the key has `backward`, for
/// a plan that serves it. An empty `arch` is that of the key's device.
std::vector<std::string> module_sources(const passes::Optimised& program, const runtime::KernelKey& key,
                                        const std::string& arch = {});

/// The same for make_block_masker().
std::string block_masker_source(const passes::Optimised& program);

/// How GPUs of the named architecture call theirs, which is sm_90a for sm_90. Fails if no kernel serves them.
std::string arch_of_gpus(const std::string& name);

/// For the formats cuda, ptx and cubin.
std::string emit(const passes::Optimised& program, const runtime::KernelKey& key,
                 const experimental::EmitOptions& options);

/// The driver's stream-ordered pool.
std::shared_ptr<Allocator> default_allocator();

/// Waits for the stream, then copies.
void copy_to_host(void* host, const void* source, std::size_t bytes, Device device, Stream stream);

experimental::Finding find_nvrtc();
experimental::Finding find_driver();
experimental::Finding find_gpu();

}  // namespace maskl::cuda
