#include "backends/cuda/driver/nvrtc.hpp"

#include <dlfcn.h>

#include <vector>

#include "backends/cuda/driver/nvrtc_library.hpp"
#include "backends/cuda/driver/target.hpp"
#include "core/counters.hpp"
#include "core/embedded.hpp"
#include "core/fail.hpp"
#include "core/fork.hpp"
#include "runtime/cache/cache.hpp"

namespace maskl::cuda {
namespace {

using Program = Nvrtc::Program;
constexpr int success = Nvrtc::success;

/// Some kernels have instructions that older releases refuse.
constexpr Version oldest_complete_nvrtc{12, 1};

std::string contents_of(const Nvrtc::Output& output, Program program) {
  std::size_t bytes = 0;
  if (output.size(program, &bytes) != success) return {};
  std::string text(bytes, '\0');
  output.copy(program, text.data());
  return text;
}

/// NVRTC opens these by name, which fails where its wheel has no run path, unless they are loaded already.
void load_builtins(const Nvrtc& api) {
  const auto builtins = api.path.parent_path() / ("libnvrtc-builtins.so." + api.version.text());
  dlopen(builtins.c_str(), RTLD_LAZY | RTLD_LOCAL);
}

bool is_virtual(const std::string& target) { return target.starts_with("compute_"); }

std::vector<std::string> flags_for(const std::string& target) {
  std::vector<std::string> flags{"--gpu-architecture=" + target, "--std=c++20", "--device-as-default-execution-space"};
  if (!is_virtual(target)) flags.emplace_back("--ptxas-options=-v");
  if (const int forced = forced_instruction_set(); forced != 0)
    flags.push_back(fmt::format("-DMASKL_INSTRUCTIONS={}", forced));
  if (suits_sanitizer()) flags.emplace_back("-DMASKL_SANITIZER");
  // Both keep NVRTC from changing the process: by setrlimit, and by starting CUDA for a cache of its own.
  if (nvrtc().version >= Version{12, 4}) flags.emplace_back("--modify-stack-limit=false");
  if (nvrtc().version >= Version{12, 9}) flags.emplace_back("--no-cache");
  return flags;
}

const std::string& kernels_digest() {
  static const std::string& digest = *[] {
    cache::Key key;
    for (const EmbeddedFile& file : embedded_kernels()) key.add(file.name, file.text);
    return new std::string(key.digest());
  }();
  return digest;
}

bool reports_serialised_products(const std::string& log) {
  return log.find("wgmma.mma_async instructions are serialized") != std::string::npos;
}

std::string without_terminator(std::string text) {
  if (!text.empty()) text.pop_back();
  return text;
}

}  // namespace

const std::vector<int>& known_capabilities() { return nvrtc().capabilities; }

Compiled compile(const std::string& source, const std::string& target) {
  const ForkGuard guard;
  const Nvrtc& api = nvrtc();
  load_builtins(api);
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const EmbeddedFile& file : embedded_kernels()) {
    names.push_back(file.name);
    texts.push_back(file.text.data());
  }
  const std::vector<std::string> flags = flags_for(target);
  std::vector<const char*> options;
  options.reserve(flags.size());
  for (const std::string& flag : flags) options.push_back(flag.c_str());

  Program program = nullptr;
  int status =
      api.create(&program, source.c_str(), "maskl.cu", static_cast<int>(names.size()), texts.data(), names.data());
  if (status != success) fail(ErrorCode::compiler, "NVRTC could not start: {}", api.error_text(status));
  const std::unique_ptr<Program, decltype(api.destroy)> owner(&program, api.destroy);
  ++counted::compilations;
  status = api.compile(program, static_cast<int>(options.size()), options.data());
  std::string log = without_terminator(contents_of(api.log, program));
  if (status != success && api.version < oldest_complete_nvrtc) {
    fail(ErrorCode::unavailable, "NVRTC {} is too old for this kernel; {}", api.version.text(), nvrtc_advice());
  }
  if (status != success) fail(ErrorCode::compiler, "NVRTC failed for {}: {}\n{}", target, api.error_text(status), log);
  return {without_terminator(contents_of(api.ptx, program)), contents_of(api.cubin, program), std::move(log)};
}

std::string tag_of(const std::string& source, const std::string& target) {
  return cache::Key().add("source", source).add("kernels", kernels_digest()).add("target", target).digest();
}

std::shared_ptr<const Image> cached_image(const std::string& source, const std::string& target) {
  cache::Key key;
  key.add("image", tag_of(source, target));
  key.add("nvrtc", fmt::format("{} of {} bytes", nvrtc().version.text(), nvrtc().file_bytes));
  for (const std::string& flag : flags_for(target)) key.add("flag", flag);
  // An entry's first byte says whether the rest is serialised.
  const auto entry = cache::get_or_build(key, [&] {
    const Compiled compiled = compile(source, target);
    return (reports_serialised_products(compiled.log) ? "1" : "0") +
           (is_virtual(target) ? compiled.ptx : compiled.cubin);
  });
  return std::make_shared<const Image>(Image{entry->substr(1), nvrtc().version, entry->starts_with('1')});
}

}  // namespace maskl::cuda
