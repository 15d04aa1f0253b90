// Allocations, copies and fills.
#include <cstdlib>
#include <cstring>

#include "emulator/driver/streams.hpp"
#include "emulator/machine/card.hpp"
#include "emulator/machine/memory.hpp"

namespace maskl::emulator {
namespace {

u64 free_bytes() { return memory_bytes - std::min(global_memory().bytes_in_use(), memory_bytes); }

u64 reserve(u64 bytes) {
  require(bytes <= free_bytes(), "out of memory", CUDA_ERROR_OUT_OF_MEMORY);
  return global_memory().reserve(bytes);
}

/// Unified addressing tells the two apart.
void* host_or_device(CUdeviceptr address, u64 bytes) {
  return GlobalMemory::is_device_address(address) ? global_memory().at(address, bytes)
                                                  : reinterpret_cast<void*>(address);
}

bool has_memory_pools() {
  const char* setting = std::getenv("MASKL_EMULATOR_POOLS");
  return setting == nullptr || *setting != '0';
}

void require_blocking_call() {
  require_context();
  forbid_during_capture();
}

}  // namespace

void offer_memory(Functions& functions) {
  MASKL_OFFER(MemGetInfo, [](std::size_t* free, std::size_t* total) {
    *free = free_bytes();
    *total = memory_bytes;
  });
  MASKL_OFFER(MemAlloc, [](CUdeviceptr* address, std::size_t bytes) {
    require_blocking_call();
    require(bytes != 0, "an allocation cannot be empty");
    global_memory().map(*address = reserve(bytes));
  });
  MASKL_OFFER(MemFree, [](CUdeviceptr address) {
    forbid_during_capture();
    global_memory().unmap(address);
  });
  MASKL_OFFER(MemPoolCreate, [](CUmemoryPool* pool, const CUmemPoolProps*) {
    forbid_during_capture();
    require(has_memory_pools(), "the GPU has no memory pools", CUDA_ERROR_NOT_SUPPORTED);
    *pool = reinterpret_cast<CUmemoryPool>(&global_memory());
  });
  MASKL_OFFER(MemPoolSetAttribute, [](CUmemoryPool, CUmemPool_attribute, void*) {});
  MASKL_OFFER(MemAllocFromPoolAsync, [](CUdeviceptr* address, std::size_t bytes, CUmemoryPool, CUstream stream) {
    *address = bytes == 0 ? 0 : reserve(bytes);
    if (bytes != 0) enqueue(stream, [reserved = *address](Progress&) { global_memory().map(reserved); });
  });
  MASKL_OFFER(MemFreeAsync, [](CUdeviceptr address, CUstream stream) {
    if (address != 0) enqueue(stream, [address](Progress&) { global_memory().unmap(address); });
  });
  MASKL_OFFER(MemsetD32Async, [](CUdeviceptr address, unsigned value, std::size_t count, CUstream stream) {
    require(address % sizeof(value) == 0, "the address is not a multiple of 4");
    if (count == 0) return;
    enqueue_serial(stream, [=] {
      std::byte* data = global_memory().at(address, count * sizeof(value));
      for (std::size_t i = 0; i < count; ++i) std::memcpy(data + i * sizeof(value), &value, sizeof(value));
    });
  });
  MASKL_OFFER(MemcpyHtoD, [](CUdeviceptr to, const void* from, std::size_t bytes) {
    require_blocking_call();
    std::memcpy(global_memory().at(to, bytes), from, bytes);
  });
  MASKL_OFFER(MemcpyDtoH, [](void* to, CUdeviceptr from, std::size_t bytes) {
    require_blocking_call();
    std::memcpy(to, global_memory().at(from, bytes), bytes);
  });
  MASKL_OFFER(MemcpyAsync, [](CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
    enqueue_serial(stream, [=] { std::memmove(host_or_device(to, bytes), host_or_device(from, bytes), bytes); });
  });
}

}  // namespace maskl::emulator
