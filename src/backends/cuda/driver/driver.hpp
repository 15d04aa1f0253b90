// The CUDA driver, loaded at first use.
#pragma once

#include <cuda.h>

#include <memory>
#include <optional>
#include <string>

#include "backends/cuda/driver/version.hpp"
#include "maskl/error.hpp"
#include "maskl/tensor.hpp"

namespace maskl::cuda {

// Each is looked up as CUDA 12.0 defined it, and has the same signature in cuda.h since then.
// clang-format off
#define MASKL_DRIVER_FUNCTIONS(X) \
  X(Init) X(DriverGetVersion) X(GetErrorName) X(GetErrorString) X(DeviceGet) X(DeviceGetCount) X(DeviceGetName) \
  X(DeviceGetAttribute) X(DevicePrimaryCtxRetain) X(CtxGetCurrent) X(CtxGetDevice) X(CtxPushCurrent) X(CtxPopCurrent) \
  X(CtxSynchronize) X(LibraryLoadData) X(LibraryGetKernel) X(KernelGetFunction) X(KernelSetAttribute) \
  X(LaunchKernelEx) X(MemAlloc) X(MemFree) X(MemPoolCreate) X(MemPoolSetAttribute) X(MemAllocFromPoolAsync) \
  X(MemHostAlloc) X(MemHostGetDevicePointer) \
  X(MemFreeAsync) X(MemsetD32Async) X(MemcpyHtoD) X(MemcpyDtoH) X(StreamSynchronize) X(StreamIsCapturing) \
  X(StreamGetId) X(StreamWaitEvent) X(ThreadExchangeStreamCaptureMode) X(EventCreate) X(EventDestroy) X(EventRecord) \
  X(EventElapsedTime) X(TensorMapEncodeTiled) X(StreamCreate) X(StreamDestroy) X(StreamBeginCapture) \
  X(StreamEndCapture) X(GraphInstantiateWithFlags) X(GraphLaunch) X(GraphDestroy) X(GraphExecDestroy) X(MemcpyAsync) \
  X(MemGetInfo) X(LibraryUnload) X(EventQuery)
// clang-format on

struct Driver {
#define MASKL_DECLARE(name) decltype(&cu##name) name;  // NOLINT(bugprone-macro-parentheses)
  MASKL_DRIVER_FUNCTIONS(MASKL_DECLARE)
#undef MASKL_DECLARE
  Version version;
};

/// Throws `unavailable`, saying what to install, when there is no driver or no GPU.
const Driver& driver();

/// The release of CUDA that the driver is for, if there is one. Asking does not start CUDA.
std::optional<Version> installed_driver();

[[noreturn]] void throw_driver_error(CUresult result, const char* action);

/// `action` completes the sentence "CUDA could not ...".
inline void check(CUresult result, const char* action) {
  if (result != CUDA_SUCCESS) throw_driver_error(result, action);
}

inline CUstream stream_of(void* stream) { return static_cast<CUstream>(stream); }
inline CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

bool is_capturing(CUstream stream);

/// Unlike its handle, a stream's id is never used again.
using StreamId = unsigned long long;
StreamId id_of(CUstream stream);

/// Such as "sm_86" for 86, and "sm_90a" for 90.
std::string arch_of(int capability);

struct Gpu {
  CUdevice handle;
  std::string name;
  int capability;  ///< 10 * major + minor
  int multiprocessors;
  int l2_bytes;
  int shared_bytes;  ///< The most for one block.
  bool has_memory_pools;

  /// NVRTC's name for this GPU's own instruction set.
  std::string arch() const { return arch_of(capability); }
};

const Gpu& gpu_of(Device device);

/// How many SMs the stream's work can use, which in a green context are not all of the GPU's.
int multiprocessors_for(const Gpu& gpu, CUstream stream);

/// Makes a context of the GPU current: the caller's if it is on that GPU, and otherwise the primary one.
class ContextScope {
 public:
  explicit ContextScope(const Gpu& gpu);
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

 private:
  bool pushed_ = false;
};

/// Calls `destroy` on the handle, in a context of its GPU, when the last copy goes.
template <class Thing, class Destroy>
std::shared_ptr<Thing> owned(const Gpu& gpu, Thing* handle, Destroy destroy) {
  return {handle, [&gpu, destroy](Thing* last) {
            try {
              const ContextScope scope(gpu);
              destroy(last);
            } catch (const Error&) {
              // The context is gone, and what it held with it.
            }
          }};
}

/// Lets this thread load code and make pools while some stream is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver().ThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { driver().ThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace maskl::cuda
