// One device, with one context.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "emulator/driver/entry.hpp"
#include "emulator/machine/card.hpp"

namespace maskl::emulator {
namespace {

thread_local int context_depth = 0;

CUcontext the_context() {
  static int context;
  return reinterpret_cast<CUcontext>(&context);
}

int setting(const char* name, int usual) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoi(text) : usual;
}

u32 attribute(CUdevice_attribute which) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return card().capability / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return card().capability % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return card().multiprocessors;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return card().l2_bytes;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return default_shared_bytes;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return card().shared_bytes;
    case CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK: return card().reserved_shared_bytes();
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return card().shared_bytes + card().reserved_shared_bytes();
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return card().threads_per_multiprocessor();
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return registers_per_multiprocessor;
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return setting("MASKL_EMULATOR_POOLS", 1);
    default: fault("the emulator lacks device attribute {}", static_cast<int>(which));
  }
}

}  // namespace

void require_context() { require(context_depth > 0, "no context is current", CUDA_ERROR_INVALID_CONTEXT); }

void offer_devices(Functions& functions) {
  MASKL_OFFER(Init, [](unsigned) { card(); });
  MASKL_OFFER(DriverGetVersion, [](int* version) { *version = setting("MASKL_EMULATOR_DRIVER", CUDA_VERSION); });
  MASKL_OFFER(DeviceGetCount, [](int* count) { *count = 1; });
  MASKL_OFFER(DeviceGet, [](CUdevice* device, int index) {
    require(index == 0, "there is one device", CUDA_ERROR_INVALID_DEVICE);
    *device = 0;
  });
  MASKL_OFFER(DeviceGetName, [](char* name, int size, CUdevice) { std::snprintf(name, size, "MaskL emulator"); });
  MASKL_OFFER(DeviceGetAttribute, [](int* value, CUdevice_attribute which, CUdevice) { *value = attribute(which); });
  MASKL_OFFER(DevicePrimaryCtxRetain, [](CUcontext* context, CUdevice) { *context = the_context(); });
  MASKL_OFFER(CtxGetCurrent, [](CUcontext* context) { *context = context_depth > 0 ? the_context() : nullptr; });
  MASKL_OFFER(CtxGetDevice, [](CUdevice* device) {
    require_context();
    *device = 0;
  });
  MASKL_OFFER(CtxPushCurrent, [](CUcontext context) {
    require(context == the_context(), "that is not a context", CUDA_ERROR_INVALID_CONTEXT);
    ++context_depth;
  });
  MASKL_OFFER(CtxSetCurrent,
              [](CUcontext context) { context_depth = std::max(context_depth, 1) - (context == nullptr ? 1 : 0); });
  MASKL_OFFER(CtxPopCurrent, [](CUcontext* context) {
    require_context();
    --context_depth;
    if (context != nullptr) *context = the_context();
  });
}

}  // namespace maskl::emulator
