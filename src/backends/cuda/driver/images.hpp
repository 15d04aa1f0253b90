// What the driver loads for a module: a cubin, or PTX that it compiles itself. It comes from a bundle that this process
// has loaded, or else from NVRTC through the cache. `arch` is a GPU's, such as "sm_90a".
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "maskl/tensor.hpp"

namespace maskl::cuda {

/// What NVRTC is asked for. That is the arch, unless CUDA_FORCE_PTX_JIT is 1, which asks for the arch's PTX, or NVRTC
/// does not know the arch, which asks for the PTX of the newest plain one below it.
std::string target_for(const std::string& arch, const std::vector<int>& known_capabilities);

std::shared_ptr<const std::string> image_of(const std::string& source, const std::string& arch);

using ImagesByTag = std::map<std::string, std::shared_ptr<const std::string>>;

/// Compiles side by side.
ImagesByTag images_of(const std::vector<std::string>& sources, const std::string& arch);

/// They serve every later module of this process whose tag they have.
void add_bundled_images(const ImagesByTag& images);
bool is_bundled(const std::string& source, Device gpu);

}  // namespace maskl::cuda
