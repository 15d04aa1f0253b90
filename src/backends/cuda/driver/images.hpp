// What the driver loads for a module: a cubin, or PTX that it compiles itself. It comes from a bundle that this process
// has loaded, or else from NVRTC through the cache. `arch` is a GPU's, such as "sm_90a".
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "backends/cuda/driver/nvrtc.hpp"
#include "maskl/tensor.hpp"

namespace maskl::cuda {

/// What NVRTC is asked for. That is the arch, unless CUDA_FORCE_PTX_JIT is 1, which asks for the arch's PTX, or NVRTC
/// does not know the arch, which asks for the PTX of the newest plain one below it.
std::string target_for(const std::string& arch, const std::vector<int>& known_capabilities);

std::shared_ptr<const Image> image_of(const std::string& source, const std::string& arch);

using ImagesByTag = std::map<std::string, std::shared_ptr<const Image>>;

/// Compiles side by side.
ImagesByTag images_of(const std::vector<std::string>& sources, const std::string& arch);

/// They serve every later module of this process whose tag they have.
void add_bundled_images(const ImagesByTag& images);
/// Whether a bundle has an image for it that the driver can load.
bool is_bundled(const std::string& source, Device gpu);
/// Why the driver cannot load the image that a bundle has for it, or empty.
std::string obstacle_to_bundled(const std::string& source, Device gpu);

/// Why this machine's driver cannot load it, with the way out; or empty, also where there is no driver.
std::string obstacle_to_loading(const Image& image);

/// On standard error, once in a process. Every function above that gives an image has done so.
void warn_if_serialised(const Image& image, bool is_bundled = false);
bool has_met_serialised_kernel();

}  // namespace maskl::cuda
