#include "backends/cuda/driver/images.hpp"

#include <algorithm>
#include <cstdlib>
#include <future>
#include <mutex>
#include <optional>
#include <set>

#include "backends/cuda/driver/driver.hpp"
#include "backends/cuda/driver/nvrtc.hpp"
#include "core/fail.hpp"

namespace maskl::cuda {
namespace {

constexpr std::string_view real_prefix = "sm_";

using TaggedImage = ImagesByTag::value_type;

struct Bundled {
  std::mutex mutex;
  ImagesByTag images;
};

/// Never destroyed, because other threads may still be compiling when the process exits.
Bundled& bundled() {
  static auto& instance = *new Bundled;
  return instance;
}

bool is_ptx_forced() {
  const char* value = std::getenv("CUDA_FORCE_PTX_JIT");
  return value != nullptr && std::string_view(value) == "1";
}

std::string virtual_target(const std::string& arch) { return "compute_" + arch.substr(real_prefix.size()); }

std::optional<TaggedImage> find_bundled(const std::string& source, const std::string& arch) {
  std::vector<std::string> tags{tag_of(source, virtual_target(arch))};
  if (!is_ptx_forced()) tags.insert(tags.begin(), tag_of(source, arch));
  const std::scoped_lock lock(bundled().mutex);
  for (const std::string& tag : tags) {
    if (const auto found = bundled().images.find(tag); found != bundled().images.end()) return *found;
  }
  return std::nullopt;
}

TaggedImage find_or_compile(const std::string& source, const std::string& arch) {
  if (const std::optional<TaggedImage> found = find_bundled(source, arch)) return *found;
  const std::string target = target_for(arch, known_capabilities());
  // PTX is tagged by the GPU that it is for, since find_bundled cannot ask NVRTC what it would have chosen.
  return {tag_of(source, target == arch ? arch : virtual_target(arch)), cached_image(source, target)};
}

}  // namespace

std::string target_for(const std::string& arch, const std::vector<int>& known_capabilities) {
  const int capability = std::stoi(arch.substr(real_prefix.size()));
  const auto newer = std::ranges::upper_bound(known_capabilities, capability);
  if (newer == known_capabilities.begin()) {
    fail(ErrorCode::unsupported, "the NVRTC that was found is too new for an {} GPU; install that of CUDA 12", arch);
  }
  const int nearest = *std::prev(newer);
  if (nearest != capability) return fmt::format("compute_{}", nearest);
  return is_ptx_forced() ? virtual_target(arch) : arch;
}

std::shared_ptr<const std::string> image_of(const std::string& source, const std::string& arch) {
  return find_or_compile(source, arch).second;
}

ImagesByTag images_of(const std::vector<std::string>& sources, const std::string& arch) {
  std::vector<std::future<TaggedImage>> compiling;
  compiling.reserve(sources.size());
  for (const std::string& source : std::set(sources.begin(), sources.end())) {
    compiling.push_back(std::async(std::launch::async, find_or_compile, source, arch));
  }
  ImagesByTag images;
  for (std::future<TaggedImage>& image : compiling) images.insert(image.get());
  return images;
}

void add_bundled_images(const ImagesByTag& images) {
  const std::scoped_lock lock(bundled().mutex);
  for (const auto& [tag, image] : images) bundled().images.insert_or_assign(tag, image);
}

bool is_bundled(const std::string& source, Device gpu) { return find_bundled(source, gpu_of(gpu).arch()).has_value(); }

}  // namespace maskl::cuda
