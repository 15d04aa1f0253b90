// What can be learnt without running anything: generated code, and what this machine has.
#include "backends/cuda/backend.hpp"
#include "backends/cuda/driver/nvrtc.hpp"
#include "backends/cuda/families/backward.hpp"
#include "backends/cuda/families/decoder.hpp"
#include "backends/cuda/families/forward.hpp"
#include "backends/cuda/plan/planner.hpp"

namespace maskl::cuda {
namespace {

std::string source_of(const passes::Optimised& program, const experimental::EmitOptions& options) {
  const ProgramData mask = ProgramData::of_mask(program);
  if (options.kernel == "plan") return Planner::source(mask);
  const ProgramData score = ProgramData::of_score(program, options.kernel == "backward");
  const Target target = Target::named(options.arch);
  const auto config = [&](Pass pass) {
    const Formats formats = Formats::of(options.signature);
    return KernelConfig::choose(pass, formats, target, demands_of(formats, mask, score));
  };
  if (options.kernel == "backward") return Backward::source(config(Pass::backward), mask, score);
  return options.kernel == "decode" ? Decoder::source(config(Pass::decode), mask, score)
                                    : Forward::source(config(Pass::forward), mask, score);
}

template <class Describe>
experimental::Finding find(Describe describe) {
  try {
    return {true, describe()};
  } catch (const Error& error) {
    return {false, error.what()};
  }
}

}  // namespace

std::string emit(const passes::Optimised& program, const experimental::EmitOptions& options) {
  std::string source = source_of(program, options);
  if (options.format == experimental::Format::ptx) return compile(source, options.arch).ptx;
  if (options.format == experimental::Format::cubin) return *cached_image(source, options.arch);
  return source;
}

experimental::Finding find_nvrtc() { return find(describe_nvrtc); }

experimental::Finding find_driver() {
  return find([] { return fmt::format("for CUDA {}.{}", driver().version / 1000, driver().version % 1000 / 10); });
}

experimental::Finding find_gpu() {
  return find([] {
    const Gpu& gpu = gpu_of(Device::cuda());
    const Target target = Target::of(gpu);
    describe_nvrtc();
    return fmt::format("{} ({}, {} SMs)", gpu.name, target.arch, gpu.multiprocessors);
  });
}

}  // namespace maskl::cuda

std::vector<std::string> maskl::experimental::explain_tiles(const std::string& arch) {
  return cuda::explain_tiles(cuda::Target::of(arch, Device::cuda()));
}
