// Compiling with NVRTC. It needs no GPU.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backends/cuda/driver/version.hpp"

namespace maskl::cuda {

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

/// What the driver loads.
struct Image {
  std::string bytes{};         ///< A cubin, or for a virtual target the PTX.
  Version compiler{};          ///< Zero if a bundle does not say.
  bool is_serialised = false;  ///< ptxas made its wgmma products wait for each other.
};

/// Through the cache.
std::shared_ptr<const Image> cached_image(const std::string& source, const std::string& target);

}  // namespace maskl::cuda
