#include "backends/cuda/driver/nvrtc.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <vector>

#include "backends/cuda/driver/target.hpp"
#include "core/counters.hpp"
#include "core/embedded.hpp"
#include "core/fail.hpp"
#include "maskl/experimental.hpp"
#include "runtime/cache/cache.hpp"

namespace maskl::cuda {
namespace {

using Program = struct OpaqueProgram*;
constexpr int success = 0;

struct Output {
  int (*size)(Program, std::size_t*);
  int (*copy)(Program, char*);

  std::string of(Program program) const {
    std::size_t bytes = 0;
    if (size(program, &bytes) != success) return {};
    std::string text(bytes, '\0');
    copy(program, text.data());
    return text;
  }
};

struct Nvrtc {
  int (*create)(Program*, const char*, const char*, int, const char* const*, const char* const*);
  int (*compile)(Program, int, const char* const*);
  int (*destroy)(Program*);
  const char* (*error_text)(int);
  Output log, ptx, cubin;
  int major, minor;
  std::vector<int> capabilities;
  std::filesystem::path path;
  /// Patches of a release report one version, but their files differ.
  std::uintmax_t file_bytes;
};

std::mutex directories_mutex;
std::vector<std::string> added_directories;

/// An empty folder stands for the loader's own search.
std::vector<std::string> search_order() {
  const auto variable = [](const char* name, const char* suffix) {
    const char* value = std::getenv(name);
    return value != nullptr && *value != '\0' ? std::string(value) + suffix : "";
  };
  std::vector<std::string> folders{variable("MASKL_NVRTC_DIR", "")};
  {
    const std::scoped_lock lock(directories_mutex);
    folders.insert(folders.end(), added_directories.begin(), added_directories.end());
  }
  folders.emplace_back(MASKL_BUILT_IN_NVRTC_DIR);
  std::erase(folders, "");
  folders.insert(folders.end(), {"", variable("CUDA_HOME", "/lib64"), variable("CUDA_PATH", "/lib64"),
                                 "/usr/local/cuda/lib64", "/opt/cuda/lib64"});
  return folders;
}

void* open_library() {
  for (const std::string& folder : search_order()) {
    for (const char* soname : {"libnvrtc.so.13", "libnvrtc.so.12"}) {
      void* library = dlopen((std::filesystem::path(folder) / soname).c_str(), RTLD_LAZY | RTLD_LOCAL);
      if (library != nullptr) return library;
    }
  }
  fail(ErrorCode::unavailable,
       "NVRTC, which compiles GPU kernels, was not found (libnvrtc.so.13 or .12). Install the CUDA toolkit, or run "
       "`pip install nvidia-cuda-nvrtc` and set MASKL_NVRTC_DIR to the folder that holds the library");
}

Nvrtc load_nvrtc() {
  void* library = open_library();
  const auto bind = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr) fail(ErrorCode::unavailable, "the NVRTC library that was found lacks {}", name);
  };
  Nvrtc api{};
  int (*version)(int*, int*) = nullptr;
  bind(version, "nvrtcVersion");
  bind(api.create, "nvrtcCreateProgram");
  bind(api.compile, "nvrtcCompileProgram");
  bind(api.destroy, "nvrtcDestroyProgram");
  bind(api.error_text, "nvrtcGetErrorString");
  bind(api.log.size, "nvrtcGetProgramLogSize");
  bind(api.log.copy, "nvrtcGetProgramLog");
  bind(api.ptx.size, "nvrtcGetPTXSize");
  bind(api.ptx.copy, "nvrtcGetPTX");
  bind(api.cubin.size, "nvrtcGetCUBINSize");
  bind(api.cubin.copy, "nvrtcGetCUBIN");
  version(&api.major, &api.minor);

  int (*count_capabilities)(int*) = nullptr;
  int (*list_capabilities)(int*) = nullptr;
  bind(count_capabilities, "nvrtcGetNumSupportedArchs");
  bind(list_capabilities, "nvrtcGetSupportedArchs");
  int count = 0;
  count_capabilities(&count);
  api.capabilities.resize(static_cast<std::size_t>(count));
  list_capabilities(api.capabilities.data());
  std::ranges::sort(api.capabilities);

  Dl_info where{};
  if (dladdr(reinterpret_cast<void*>(version), &where) != 0) api.path = where.dli_fname;
  std::error_code unreadable;
  api.file_bytes = std::filesystem::file_size(api.path, unreadable);
  return api;
}

const Nvrtc& nvrtc() {
  static const Nvrtc& api = *new Nvrtc(load_nvrtc());
  return api;
}

/// NVRTC opens these by name, which fails where its wheel has no run path, unless they are loaded already.
void load_builtins(const Nvrtc& api) {
  const auto builtins = api.path.parent_path() / fmt::format("libnvrtc-builtins.so.{}.{}", api.major, api.minor);
  dlopen(builtins.c_str(), RTLD_LAZY | RTLD_LOCAL);
}

bool is_virtual(const std::string& target) { return target.starts_with("compute_"); }

std::vector<std::string> flags_for(const std::string& target) {
  std::vector<std::string> flags{"--gpu-architecture=" + target, "--std=c++20", "--device-as-default-execution-space"};
  if (!is_virtual(target)) flags.emplace_back("--ptxas-options=-v");
  if (const int forced = forced_instruction_set(); forced != 0)
    flags.push_back(fmt::format("-DMASKL_INSTRUCTIONS={}", forced));
  const int version = 100 * nvrtc().major + nvrtc().minor;
  // Both keep NVRTC from changing the process: by setrlimit, and by starting CUDA for a cache of its own.
  if (version >= 1204) flags.emplace_back("--modify-stack-limit=false");
  if (version >= 1209) flags.emplace_back("--no-cache");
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

std::string without_terminator(std::string text) {
  if (!text.empty()) text.pop_back();
  return text;
}

}  // namespace

std::string describe_nvrtc() {
  return fmt::format("NVRTC {}.{} ({})", nvrtc().major, nvrtc().minor, nvrtc().path.string());
}

const std::vector<int>& known_capabilities() { return nvrtc().capabilities; }

Compiled compile(const std::string& source, const std::string& target) {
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
  std::string log = without_terminator(api.log.of(program));
  if (status != success) fail(ErrorCode::compiler, "NVRTC failed for {}: {}\n{}", target, api.error_text(status), log);
  return {without_terminator(api.ptx.of(program)), api.cubin.of(program), std::move(log)};
}

std::string tag_of(const std::string& source, const std::string& target) {
  return cache::Key().add("source", source).add("kernels", kernels_digest()).add("target", target).digest();
}

std::shared_ptr<const std::string> cached_image(const std::string& source, const std::string& target) {
  cache::Key key;
  key.add("module", tag_of(source, target));
  key.add("nvrtc", fmt::format("{}.{} of {} bytes", nvrtc().major, nvrtc().minor, nvrtc().file_bytes));
  for (const std::string& flag : flags_for(target)) key.add("flag", flag);
  return cache::get_or_build(key, [&] {
    Compiled compiled = compile(source, target);
    return std::move(is_virtual(target) ? compiled.ptx : compiled.cubin);
  });
}

}  // namespace maskl::cuda

void maskl::experimental::add_nvrtc_directory(const std::string& directory) {
  const std::scoped_lock lock(cuda::directories_mutex);
  cuda::added_directories.push_back(directory);
}
