#include "emulator/driver/entry.hpp"

#include <mutex>

namespace maskl::emulator {
namespace {

/// cuGetErrorString gives this, so that it reaches whoever reports the status.
thread_local std::string last_reason;

const char* name_of(CUresult status) {
  switch (status) {
    case CUDA_ERROR_INVALID_VALUE: return "CUDA_ERROR_INVALID_VALUE";
    case CUDA_ERROR_LAUNCH_FAILED: return "CUDA_ERROR_LAUNCH_FAILED";
    case CUDA_ERROR_OUT_OF_MEMORY: return "CUDA_ERROR_OUT_OF_MEMORY";
    default: return "refused by the emulator";
  }
}

Functions all_functions() {
  Functions functions;
  MASKL_OFFER(GetErrorName, [](CUresult status, const char** name) { *name = name_of(status); });
  MASKL_OFFER(GetErrorString, [](CUresult, const char** text) { *text = last_reason.c_str(); });
  for (const auto offer :
       {offer_devices, offer_host_memory, offer_kernels, offer_memory, offer_streams, offer_tensor_maps}) {
    offer(functions);
  }
  return functions;
}

void* function_named(const char* name) {
  static const Functions& functions = *new Functions(all_functions());
  const auto found = functions.by_name.find(name);
  return found == functions.by_name.end() ? nullptr : found->second;
}

}  // namespace

CUresult status_of(const std::function<void()>& call) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  try {
    call();
    return CUDA_SUCCESS;
  } catch (const Refusal& refusal) {
    last_reason = refusal.reason;
    return refusal.status;
  } catch (const std::exception& cause) {
    last_reason = cause.what();
    return CUDA_ERROR_LAUNCH_FAILED;
  }
}

}  // namespace maskl::emulator

#pragma GCC visibility push(default)

CUresult cuGetProcAddress(const char* symbol, void** pfn, int /*cudaVersion*/, cuuint64_t /*flags*/,
                          CUdriverProcAddressQueryResult* /*symbolStatus*/) {
  *pfn = maskl::emulator::function_named(symbol);
  return *pfn == nullptr ? CUDA_ERROR_NOT_FOUND : CUDA_SUCCESS;
}

// These are also found by dlsym, for programs that set up their own context and memory.
#define MASKL_NAMED(name) reinterpret_cast<decltype(&cu##name)>(maskl::emulator::function_named("cu" #name))

CUresult cuInit(unsigned Flags) { return MASKL_NAMED(Init)(Flags); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return MASKL_NAMED(DeviceGet)(device, ordinal); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* pctx, CUdevice dev) {
  return MASKL_NAMED(DevicePrimaryCtxRetain)(pctx, dev);
}
CUresult cuCtxSetCurrent(CUcontext ctx) { return MASKL_NAMED(CtxSetCurrent)(ctx); }
CUresult cuMemAlloc(CUdeviceptr* dptr, size_t bytesize) { return MASKL_NAMED(MemAlloc)(dptr, bytesize); }
CUresult cuMemcpyHtoD(CUdeviceptr dstDevice, const void* srcHost, size_t ByteCount) {
  return MASKL_NAMED(MemcpyHtoD)(dstDevice, srcHost, ByteCount);
}
CUresult cuMemcpyDtoH(void* dstHost, CUdeviceptr srcDevice, size_t ByteCount) {
  return MASKL_NAMED(MemcpyDtoH)(dstHost, srcDevice, ByteCount);
}

#pragma GCC visibility pop
