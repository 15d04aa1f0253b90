// What this machine has for running on a GPU.
#include "backends/cuda/backend.hpp"
#include "backends/cuda/driver/images.hpp"
#include "backends/cuda/driver/nvrtc_library.hpp"
#include "backends/cuda/driver/target.hpp"
#include "core/fail.hpp"

namespace maskl::cuda {
namespace {

template <class Describe>
experimental::Finding find(Describe describe) {
  try {
    return {true, describe()};
  } catch (const Error& error) {
    return {false, error.what()};
  }
}

}  // namespace

experimental::Finding find_nvrtc() {
  return find([] {
    std::string found = fmt::format("NVRTC {} ({})", nvrtc().version.text(), nvrtc().path.string());
    if (nvrtc().version >= oldest_quick_nvrtc && !has_met_serialised_kernel()) return found;
    return found + "; it serialises wgmma, which slows Hopper's kernels" +
           (nvrtc().version < good_nvrtc ? "; " + nvrtc_advice() : "");
  });
}

experimental::Finding find_driver() {
  return find([] { return "for CUDA " + driver().version.text(); });
}

experimental::Finding find_gpu() {
  return find([] {
    const Gpu& gpu = gpu_of(Device::cuda());
    const Target target = Target::of(gpu);
    if (const std::string obstacle = obstacle_to_loading({.compiler = nvrtc().version}); !obstacle.empty()) {
      fail(ErrorCode::unavailable, "{}", obstacle);
    }
    return fmt::format("{} ({}, {} SMs)", gpu.name, target.arch, gpu.multiprocessors);
  });
}

}  // namespace maskl::cuda
