// NVRTC, loaded at first use. It needs no GPU.
#pragma once

#include <memory>
#include <string>
#include <vector>

namespace maskl::cuda {

/// Its version and path. Throws `unavailable`, saying what to install, when it is missing.
std::string describe_nvrtc();

struct Compiled {
  std::string ptx;
  std::string cubin;
  std::string log;  ///< With ptxas's count of registers and spills for each kernel.
};

/// The compute capabilities that it compiles for, such as 90, in rising order.
const std::vector<int>& known_capabilities();

/// Compiles `source`, which may include the files of kernels/, for a target such as "sm_90a". A virtual target, such
/// as "compute_90a", gives no cubin.
Compiled compile(const std::string& source, const std::string& target);

/// A digest of what a module means: its source, all the files of kernels/, and the target. So it changes whenever the
/// launch interface can have. NVRTC's version is left out, so that finding a bundled module needs no NVRTC.
std::string tag_of(const std::string& source, const std::string& target);

/// Through the cache: the cubin, or for a virtual target the PTX.
std::shared_ptr<const std::string> cached_image(const std::string& source, const std::string& target);

}  // namespace maskl::cuda
