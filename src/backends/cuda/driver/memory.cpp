// Device memory: the default allocator, lifetimes across streams, and copies.
#include "backends/cuda/driver/memory.hpp"

#include <algorithm>
#include <mutex>

#include "backends/cuda/backend.hpp"
#include "core/fail.hpp"

namespace maskl::cuda {
namespace {

/// A pool of our own, because the device's default one returns its memory at every synchronisation. A GPU
/// without pools, such as a fraction of a virtual one, gets plain allocations, whose release waits for the stream.
class PoolAllocator final : public Allocator {
 public:
  void* allocate(std::size_t bytes, Device device, Stream stream) override {
    const ContextScope scope(gpu_of(device));
    CUdeviceptr address = 0;
    const CUresult result = gpu_of(device).has_memory_pools
                                ? driver().MemAllocFromPoolAsync(&address, bytes, pool_for(device), stream_of(stream))
                                : allocate_plainly(address, bytes, stream_of(stream));
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
    check(result, "allocate memory");
    return reinterpret_cast<void*>(address);
  }

  void release(void* data, std::size_t /*bytes*/, Device device, Stream stream) noexcept override {
    try {
      const ContextScope scope(gpu_of(device));
      const RelaxedCapture relaxed;
      if (gpu_of(device).has_memory_pools) {
        driver().MemFreeAsync(address_of(data), stream_of(stream));
      } else {
        driver().StreamSynchronize(stream_of(stream));
        driver().MemFree(address_of(data));
      }
    } catch (const Error&) {
      // The context is gone, and its memory with it.
    }
  }

 private:
  static CUresult allocate_plainly(CUdeviceptr& address, std::size_t bytes, CUstream stream) {
    if (is_capturing(stream)) {
      fail(ErrorCode::unsupported,
           "this GPU has no memory pools, so a call that a graph captures needs a workspace or an allocator");
    }
    const RelaxedCapture relaxed;
    return driver().MemAlloc(&address, bytes);
  }

  CUmemoryPool pool_for(Device device) {
    const std::scoped_lock lock(mutex_);
    CUmemoryPool& pool = pools_[device.index];
    if (pool == nullptr) {
      const RelaxedCapture relaxed;
      CUmemPoolProps properties{};
      properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
      properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device.index};
      check(driver().MemPoolCreate(&pool, &properties), "create a memory pool");
      cuuint64_t kept_bytes = 256 << 20;
      check(driver().MemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept_bytes), "set up a memory pool");
    }
    return pool;
  }

  Mutex mutex_;
  std::map<int, CUmemoryPool> pools_;
};

}  // namespace

std::shared_ptr<Allocator> default_allocator() {
  static const auto& allocator = *new std::shared_ptr<Allocator>(std::make_shared<PoolAllocator>());
  return allocator;
}

Allocator& TrackingAllocator::source() const { return callers_ ? *callers_ : *default_allocator(); }

void* TrackingAllocator::allocate(std::size_t bytes, Device device, Stream stream) {
  device_ = device;
  home_ = stream;
  {
    // A block that a graph allocates is freed by that graph too.
    const ContextScope scope(gpu_of(device));
    returns_home_ = callers_ || is_capturing(stream_of(stream));
  }
  void* data = source().allocate(bytes, device, stream);
  try {
    if (data != nullptr) note_use(stream);
  } catch (const Error&) {
    source().release(data, bytes, device, stream);
    throw;
  }
  return data;
}

void TrackingAllocator::release(void* data, std::size_t bytes, Device device, Stream stream) noexcept {
  std::shared_ptr<CUstream_st> own;
  try {
    const ContextScope scope(gpu_of(device));
    const RelaxedCapture relaxed;
    if (!returns_home_) {
      CUstream created = nullptr;
      check(driver().StreamCreate(&created, CU_STREAM_NON_BLOCKING), "create a stream");
      own = owned(gpu_of(device), created, driver().StreamDestroy);
      stream = created;
    }
    for (const auto& [id, event] : last_uses_) {
      driver().StreamWaitEvent(stream_of(stream), event, 0);
      driver().EventDestroy(event);
    }
  } catch (const Error&) {
    if (!callers_) return;  // The context is gone, and its memory with it.
  }
  source().release(data, bytes, device, stream);
}

void TrackingAllocator::note_use(Stream stream) {
  if (returns_home_ && stream == home_ && stream != CU_STREAM_PER_THREAD) return;
  const ContextScope scope(gpu_of(device_));
  if (is_capturing(stream_of(stream))) return;
  const StreamId id = id_of(stream_of(stream));
  const std::scoped_lock lock(mutex_);
  CUevent& event = last_uses_[id];
  if (event == nullptr) check(driver().EventCreate(&event, CU_EVENT_DISABLE_TIMING), "create an event");
  check(driver().EventRecord(event, stream_of(stream)), "record an event");
}

void copy_to_host(void* host, const void* source, std::size_t bytes, Device device, Stream stream) {
  const ContextScope scope(gpu_of(device));
  check(driver().StreamSynchronize(stream_of(stream)), "finish the stream's work");
  if (bytes != 0) check(driver().MemcpyDtoH(host, address_of(source), bytes), "copy to the host");
}

}  // namespace maskl::cuda

namespace maskl::experimental {

DeviceBuffer::DeviceBuffer(Device device, std::size_t bytes) : device_(device), bytes_(bytes) {
  const cuda::ContextScope scope(cuda::gpu_of(device));
  CUdeviceptr address = 0;
  cuda::check(cuda::driver().MemAlloc(&address, std::max<std::size_t>(bytes, 1)), "allocate memory");
  data_ = cuda::owned(cuda::gpu_of(device), reinterpret_cast<void*>(address),
                      [](void* data) { cuda::driver().MemFree(cuda::address_of(data)); });
}

void DeviceBuffer::upload(const void* host) {
  const cuda::ContextScope scope(cuda::gpu_of(device_));
  if (bytes_ != 0) cuda::check(cuda::driver().MemcpyHtoD(cuda::address_of(data()), host, bytes_), "copy to the GPU");
  // From pageable memory, the copy returns once it is staged.
  synchronize(device_);
}

void DeviceBuffer::download(void* host) const {
  synchronize(device_);
  cuda::copy_to_host(host, data(), bytes_, device_, nullptr);
}

void synchronize(Device device) {
  if (device.kind != Device::Kind::cuda) return;
  const cuda::ContextScope scope(cuda::gpu_of(device));
  cuda::check(cuda::driver().CtxSynchronize(), "finish the queued work");
}

}  // namespace maskl::experimental
