// NVRTC, loaded at first use. It needs no GPU.
#pragma once

#include <memory>
#include <string>

namespace maskl::cuda {

/// Its version and path. Throws `unavailable`, saying what to install, when it is missing.
std::string describe_nvrtc();

struct Compiled {
  std::string ptx;
  std::string cubin;
  std::string log;  ///< With ptxas's count of registers and spills for each kernel.
};

/// Compiles `source`, which may include the files of kernels/, for an arch such as "sm_90a".
Compiled compile(const std::string& source, const std::string& arch);

/// The same cubin, through the cache.
std::shared_ptr<const std::string> cached_cubin(const std::string& source, const std::string& arch);

}  // namespace maskl::cuda
