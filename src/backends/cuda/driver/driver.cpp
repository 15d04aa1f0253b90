#include "backends/cuda/driver/driver.hpp"

#include <dlfcn.h>

#include <array>
#include <map>
#include <mutex>
#include <vector>

#include "core/fail.hpp"
#include "core/fork.hpp"

namespace maskl::cuda {
namespace {

constexpr int oldest_driver = 12000;

std::string describe(const Driver& api, CUresult result) {
  const char* name = "an unknown error";
  const char* meaning = "";
  api.GetErrorName(result, &name);
  api.GetErrorString(result, &meaning);
  return name != nullptr && meaning != nullptr ? fmt::format("{} ({})", meaning, name)
                                               : fmt::format("error {}", static_cast<int>(result));
}

void* driver_library() { return dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL); }

/// As that release defined it, or null. By plain dlsym, the name would miss the renaming that cuda.h does.
void* function_in(void* library, const char* name, int release = oldest_driver) {
  const auto find = reinterpret_cast<decltype(&cuGetProcAddress)>(dlsym(library, "cuGetProcAddress_v2"));
  void* function = nullptr;
  if (find != nullptr) find(name, &function, release, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
  return function;
}

Version version_from(decltype(&cuDriverGetVersion) get_version) {
  int number = 0;
  get_version(&number);
  return {number / 1000, number % 1000 / 10};
}

Driver load_driver() {
  void* library = driver_library();
  if (library == nullptr) {
    fail(ErrorCode::unavailable,
         "no NVIDIA driver: libcuda.so.1 was not found. Running on a GPU needs one, with driver 525 or newer");
  }
  const auto lookup = [&](const char* name) {
    void* function = function_in(library, name);
    if (function == nullptr) fail(ErrorCode::unavailable, "the NVIDIA driver lacks {}; install 525 or newer", name);
    return function;
  };
  Driver api{};
#define MASKL_LOAD(name) api.name = reinterpret_cast<decltype(api.name)>(lookup("cu" #name));
  MASKL_DRIVER_FUNCTIONS(MASKL_LOAD)
#undef MASKL_LOAD
  api.version = version_from(api.DriverGetVersion);
  if (const CUresult result = api.Init(0); result != CUDA_SUCCESS) {
    fail(ErrorCode::unavailable, "the NVIDIA driver found no usable GPU: {}", describe(api, result));
  }
  return api;
}

Gpu inspect(int index) {
  Gpu gpu{};
  check(driver().DeviceGet(&gpu.handle, index), "open a GPU");
  std::array<char, 256> name{};
  check(driver().DeviceGetName(name.data(), name.size() - 1, gpu.handle), "name a GPU");
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    check(driver().DeviceGetAttribute(&value, which, gpu.handle), "inspect a GPU");
    return value;
  };
  gpu.name = name.data();
  gpu.capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                   attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  gpu.multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  gpu.l2_bytes = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  gpu.shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  gpu.has_memory_pools = attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) != 0;
  return gpu;
}

/// Retained for the life of the process, since calling CUDA from a static destructor is undefined.
CUcontext primary_context(CUdevice device) {
  static Mutex mutex;
  static auto& contexts = *new std::map<CUdevice, CUcontext>;
  const std::scoped_lock lock(mutex);
  CUcontext& context = contexts[device];
  if (context == nullptr) check(driver().DevicePrimaryCtxRetain(&context, device), "create a context");
  return context;
}

}  // namespace

const Driver& driver() {
  static const Driver api = load_driver();
  return api;
}

std::optional<Version> installed_driver() {
  void* library = driver_library();
  void* function = library != nullptr ? function_in(library, "cuDriverGetVersion") : nullptr;
  if (function == nullptr) return std::nullopt;
  const Version version = version_from(reinterpret_cast<decltype(&cuDriverGetVersion)>(function));
  return version.major > 0 ? std::optional(version) : std::nullopt;
}

void throw_driver_error(CUresult result, const char* action) {
  fail(result == CUDA_ERROR_OUT_OF_MEMORY ? ErrorCode::out_of_memory : ErrorCode::device, "CUDA could not {}: {}",
       action, describe(driver(), result));
}

bool is_capturing(CUstream stream) {
  CUstreamCaptureStatus status{};
  check(driver().StreamIsCapturing(stream, &status), "use the stream");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

StreamId id_of(CUstream stream) {
  StreamId id = 0;
  check(driver().StreamGetId(stream, &id), "use the stream");
  return id;
}

std::string arch_of(int capability) { return fmt::format("sm_{}{}", capability, capability == 90 ? "a" : ""); }

const Gpu& gpu_of(Device device) {
  static const std::vector<Gpu>& all = *[] {
    int count = 0;
    check(driver().DeviceGetCount(&count), "count the GPUs");
    std::vector<Gpu> found;
    found.reserve(count);
    for (int index = 0; index < count; ++index) found.push_back(inspect(index));
    return new std::vector<Gpu>(std::move(found));
  }();
  if (device.index < 0 || device.index >= std::ssize(all)) {
    fail(ErrorCode::unavailable, "there is no GPU {}: the driver found {}", device.index, all.size());
  }
  return all[device.index];
}

int multiprocessors_for(const Gpu& gpu, [[maybe_unused]] CUstream stream) {
#if CUDA_VERSION >= 12040
  const auto find = [](const char* name) {
    return driver().version >= Version{12, 4} ? function_in(driver_library(), name, 12040) : nullptr;
  };
  static const auto context_of = reinterpret_cast<decltype(&cuStreamGetGreenCtx)>(find("cuStreamGetGreenCtx"));
  static const auto share_of = reinterpret_cast<decltype(&cuGreenCtxGetDevResource)>(find("cuGreenCtxGetDevResource"));
  CUgreenCtx context = nullptr;
  if (context_of != nullptr && share_of != nullptr && context_of(stream, &context) == CUDA_SUCCESS &&
      context != nullptr) {
    CUdevResource share{};
    if (share_of(context, &share, CU_DEV_RESOURCE_TYPE_SM) == CUDA_SUCCESS && share.sm.smCount > 0) {
      return static_cast<int>(share.sm.smCount);
    }
  }
#endif
  return gpu.multiprocessors;
}

ContextScope::ContextScope(const Gpu& gpu) {
  // Asking for the device of no context is an error, which compute-sanitizer would report.
  CUcontext context = nullptr;
  CUdevice current = 0;
  const bool has_context = driver().CtxGetCurrent(&context) == CUDA_SUCCESS && context != nullptr;
  if (has_context && driver().CtxGetDevice(&current) == CUDA_SUCCESS && current == gpu.handle) return;
  check(driver().CtxPushCurrent(primary_context(gpu.handle)), "enter a context");
  pushed_ = true;
}

ContextScope::~ContextScope() {
  CUcontext popped = nullptr;
  if (pushed_) driver().CtxPopCurrent(&popped);
}

}  // namespace maskl::cuda
