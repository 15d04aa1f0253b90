// What can be learnt without running anything: generated code, and what this machine has.
#include "cuda/backend.hpp"
#include "cuda/decode/decoder.hpp"
#include "cuda/hopper/backward.hpp"
#include "cuda/hopper/forward.hpp"
#include "cuda/planner.hpp"
#include "cuda/platform/nvrtc.hpp"

namespace maskl::cuda {
namespace {

std::string source_of(const passes::Optimised& program, const experimental::EmitOptions& options) {
  const ProgramData mask = ProgramData::of_mask(program);
  if (options.kernel == "plan") return Planner::source(mask);
  if (options.arch != "sm_90a") fail(ErrorCode::unsupported, "attention kernels need sm_90a, not '{}'", options.arch);
  const ProgramData score = ProgramData::of_score(program, options.kernel == "backward");
  const Formats formats = Formats::of(options.signature);
  if (options.kernel == "backward") return HopperBackward::source(formats, mask, score);
  return options.kernel == "decode" ? Decoder::source(formats, mask, score)
                                    : HopperForward::source(ForwardConfig::choose(formats, score), mask, score);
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
    const Gpu& gpu = attention_gpu(Device::cuda());
    describe_nvrtc();
    return fmt::format("{} ({}, {} SMs)", gpu.name, gpu.arch(), gpu.multiprocessors);
  });
}

}  // namespace maskl::cuda
