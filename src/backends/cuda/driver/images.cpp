#include "backends/cuda/driver/images.hpp"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <mutex>
#include <optional>
#include <set>

#include "backends/cuda/driver/driver.hpp"
#include "backends/cuda/driver/nvrtc_library.hpp"
#include "core/fail.hpp"
#include "core/fork.hpp"

namespace maskl::cuda {
namespace {

constexpr std::string_view real_prefix = "sm_";

using TaggedImage = ImagesByTag::value_type;

struct Bundled {
  Mutex mutex;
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

/// The best first.
std::vector<TaggedImage> all_bundled(const std::string& source, const std::string& arch) {
  std::vector<std::string> tags{tag_of(source, virtual_target(arch))};
  if (!is_ptx_forced()) tags.insert(tags.begin(), tag_of(source, arch));
  std::vector<TaggedImage> images;
  const std::scoped_lock lock(bundled().mutex);
  for (const std::string& tag : tags) {
    if (const auto found = bundled().images.find(tag); found != bundled().images.end()) images.push_back(*found);
  }
  return images;
}

std::optional<TaggedImage> find_bundled(const std::string& source, const std::string& arch) {
  for (const TaggedImage& found : all_bundled(source, arch)) {
    if (obstacle_to_loading(*found.second).empty()) return found;
  }
  return std::nullopt;
}

TaggedImage compile_for(const std::string& source, const std::string& arch) {
  const std::string target = target_for(arch, known_capabilities());
  // PTX is tagged by the GPU that it is for, since find_bundled cannot ask NVRTC what it would have chosen.
  return {tag_of(source, target == arch ? arch : virtual_target(arch)), cached_image(source, target)};
}

std::atomic<bool> met_serialised_kernel{false};

TaggedImage find_or_compile(const std::string& source, const std::string& arch) {
  const std::optional<TaggedImage> found = find_bundled(source, arch);
  TaggedImage image = found ? *found : compile_for(source, arch);
  warn_if_serialised(*image.second, found.has_value());
  return image;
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

std::shared_ptr<const Image> image_of(const std::string& source, const std::string& arch) {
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
  for (const auto& [tag, image] : images) {
    const auto [held, is_new] = bundled().images.emplace(tag, image);
    if (!is_new && obstacle_to_loading(*image).empty()) held->second = image;
  }
}

bool is_bundled(const std::string& source, Device gpu) { return find_bundled(source, gpu_of(gpu).arch()).has_value(); }

std::string obstacle_to_bundled(const std::string& source, Device gpu) {
  const std::vector<TaggedImage> images = all_bundled(source, gpu_of(gpu).arch());
  return images.empty() ? "" : obstacle_to_loading(*images.front().second);
}

std::string obstacle_to_loading(const Image& image) {
  const std::optional<Version> driver = installed_driver();
  // A cubin loads on any driver of its major release. PTX needs one that is as new as its compiler.
  const bool is_ptx = !image.bytes.empty() && !image.bytes.starts_with("\177ELF");
  if (!driver || (is_ptx ? image.compiler <= *driver : image.compiler.major <= driver->major)) return "";
  const std::string way_out = is_ptx ? "use an NVRTC that is no newer than it" : nvrtc_advice();
  return fmt::format("the driver is for CUDA {}, and cannot load {} from NVRTC {}; upgrade the driver, or {}",
                     driver->text(), is_ptx ? "PTX" : "kernels", image.compiler.text(), way_out);
}

void warn_if_serialised(const Image& image, bool is_bundled) {
  if (!image.is_serialised || met_serialised_kernel.exchange(true)) return;
  std::string warning = fmt::format("NVRTC {} serialised the wgmma products of a kernel, which makes it much slower",
                                    image.compiler.text());
  if (image.compiler < good_nvrtc)
    warning += "; " + nvrtc_advice() + (is_bundled ? "; then export the bundle again" : "");
  std::fputs(("maskl: warning: " + warning + "\n").c_str(), stderr);
}

bool has_met_serialised_kernel() { return met_serialised_kernel; }

}  // namespace maskl::cuda
