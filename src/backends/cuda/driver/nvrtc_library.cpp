#include "backends/cuda/driver/nvrtc_library.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <optional>
#include <utility>

#include "backends/cuda/driver/driver.hpp"
#include "core/fail.hpp"
#include "core/lazy.hpp"
#include "maskl/experimental.hpp"

namespace maskl::cuda {
namespace {

Mutex directories_mutex;
std::vector<std::string> added_directories;

std::string folder_in(const char* variable, const char* suffix) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0' ? std::string(value) + suffix : "";
}

/// An empty folder stands for the loader's own search.
std::vector<std::string> usual_folders() {
  std::vector<std::string> folders;
  {
    const std::scoped_lock lock(directories_mutex);
    folders = added_directories;
  }
  folders.emplace_back(MASKL_BUILT_IN_NVRTC_DIR);
  std::erase(folders, "");
  folders.insert(folders.end(), {"", folder_in("CUDA_HOME", "/lib64"), folder_in("CUDA_PATH", "/lib64"),
                                 "/usr/local/cuda/lib64", "/opt/cuda/lib64"});
  return folders;
}

struct Closer {
  void operator()(void* library) const { dlclose(library); }
};

/// One that is passed over is closed again, lest another library's search by name find it.
struct Candidate {
  std::unique_ptr<void, Closer> library;
  Version version{};

  template <class Function>
  void bind(Function& function, const char* name) const {
    function = reinterpret_cast<Function>(dlsym(library.get(), name));
    if (function == nullptr) fail(ErrorCode::unavailable, "the NVRTC library that was found lacks {}", name);
  }
};

std::optional<Candidate> best_in(const std::vector<std::string>& folders) {
  const std::optional<Version> driver = installed_driver();
  const auto rank = [&](const Candidate& candidate) {
    return std::pair(!driver || candidate.version.major <= driver->major, candidate.version);
  };
  std::optional<Candidate> best;
  for (const std::string& folder : folders) {
    for (const char* soname : {"libnvrtc.so.13", "libnvrtc.so.12"}) {
      Candidate found{{dlopen((std::filesystem::path(folder) / soname).c_str(), RTLD_LAZY | RTLD_LOCAL), {}}};
      if (!found.library) continue;
      int (*version)(int*, int*) = nullptr;
      found.bind(version, "nvrtcVersion");
      version(&found.version.major, &found.version.minor);
      if (!best || rank(found) > rank(*best)) best = std::move(found);
      if (rank(*best) >= std::pair(true, good_nvrtc)) return best;
    }
  }
  return best;
}

Candidate choose() {
  const std::string named = folder_in("MASKL_NVRTC_DIR", "");
  std::optional<Candidate> best = named.empty() ? std::nullopt : best_in({named});
  if (!best) best = best_in(usual_folders());
  if (!best) {
    fail(ErrorCode::unavailable, "NVRTC, which compiles GPU kernels, was not found (libnvrtc.so.13 or .12); {}",
         nvrtc_advice());
  }
  return std::move(*best);
}

std::unique_ptr<Nvrtc> load() {
  Candidate chosen = choose();
  auto api = std::make_unique<Nvrtc>();
  api->version = chosen.version;
  chosen.bind(api->create, "nvrtcCreateProgram");
  chosen.bind(api->compile, "nvrtcCompileProgram");
  chosen.bind(api->destroy, "nvrtcDestroyProgram");
  chosen.bind(api->error_text, "nvrtcGetErrorString");
  chosen.bind(api->log.size, "nvrtcGetProgramLogSize");
  chosen.bind(api->log.copy, "nvrtcGetProgramLog");
  chosen.bind(api->ptx.size, "nvrtcGetPTXSize");
  chosen.bind(api->ptx.copy, "nvrtcGetPTX");
  chosen.bind(api->cubin.size, "nvrtcGetCUBINSize");
  chosen.bind(api->cubin.copy, "nvrtcGetCUBIN");

  int (*count_capabilities)(int*) = nullptr;
  int (*list_capabilities)(int*) = nullptr;
  chosen.bind(count_capabilities, "nvrtcGetNumSupportedArchs");
  chosen.bind(list_capabilities, "nvrtcGetSupportedArchs");
  int count = 0;
  count_capabilities(&count);
  api->capabilities.resize(static_cast<std::size_t>(count));
  list_capabilities(api->capabilities.data());
  std::ranges::sort(api->capabilities);

  Dl_info where{};
  if (dladdr(reinterpret_cast<void*>(api->create), &where) != 0) api->path = where.dli_fname;
  std::error_code unreadable;
  api->file_bytes = std::filesystem::file_size(api->path, unreadable);
  [[maybe_unused]] const void* stays_loaded = chosen.library.release();
  return api;
}

}  // namespace

const Nvrtc& nvrtc() {
  static const auto& loaded = *new Lazy<Nvrtc>;
  return loaded.get(load);
}

std::string nvrtc_advice() {
  const std::optional<Version> driver = installed_driver();
  const char* wheel = driver && driver->major < 13 ? "nvidia-cuda-nvrtc-cu12==12.9.*" : "nvidia-cuda-nvrtc==13.0.*";
  return fmt::format(
      "run `pip install --no-deps --target FOLDER '{}'`, and set MASKL_NVRTC_DIR to the folder under it that holds "
      "libnvrtc",
      wheel);
}

}  // namespace maskl::cuda

void maskl::experimental::add_nvrtc_directory(const std::string& directory) {
  const std::scoped_lock lock(cuda::directories_mutex);
  cuda::added_directories.push_back(directory);
}
