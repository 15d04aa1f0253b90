// Device memory: the default allocator, lifetimes across streams, and copies.
#include <map>
#include <mutex>

#include "backends/cuda/backend.hpp"
#include "backends/cuda/driver/driver.hpp"

namespace maskl::cuda {
namespace {

/// A pool of our own, because the device's default one returns its memory at every synchronisation.
class PoolAllocator final : public Allocator {
 public:
  void* allocate(std::size_t bytes, Device device, Stream stream) override {
    const ContextScope scope(gpu_of(device));
    CUdeviceptr address = 0;
    const CUresult result = driver().MemAllocFromPoolAsync(&address, bytes, pool_for(device), stream_of(stream));
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
    check(result, "allocate memory");
    return reinterpret_cast<void*>(address);
  }

  void release(void* data, std::size_t /*bytes*/, Device device, Stream stream) noexcept override {
    try {
      const ContextScope scope(gpu_of(device));
      driver().MemFreeAsync(address_of(data), stream_of(stream));
    } catch (const Error&) {
      // The context is gone, and its memory with it.
    }
  }

 private:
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

  std::mutex mutex_;
  std::map<int, CUmemoryPool> pools_;
};

}  // namespace

std::shared_ptr<Allocator> default_allocator() {
  static const auto& allocator = *new std::shared_ptr<Allocator>(std::make_shared<PoolAllocator>());
  return allocator;
}

/// Events rather than streams, because a stream may be destroyed before the memory is released.
struct ForeignUses::Events {
  std::mutex mutex;
  std::map<unsigned long long, CUevent> by_stream;
};

ForeignUses::ForeignUses(Device device, Stream home)
    : device_(device), home_(home), events_(std::make_unique<Events>()) {}

ForeignUses::~ForeignUses() {
  if (events_->by_stream.empty()) return;
  try {
    const ContextScope scope(gpu_of(device_));
    for (const auto& [stream, event] : events_->by_stream) {
      driver().StreamWaitEvent(stream_of(home_), event, 0);
      driver().EventDestroy(event);
    }
  } catch (const Error&) {
    // The context is gone, and its work with it.
  }
}

void ForeignUses::note(Stream stream) {
  if (stream == home_ && stream != CU_STREAM_PER_THREAD) return;
  const ContextScope scope(gpu_of(device_));
  if (is_capturing(stream_of(stream))) return;
  unsigned long long id = 0;
  check(driver().StreamGetId(stream_of(stream), &id), "use the stream");
  const std::scoped_lock lock(events_->mutex);
  CUevent& event = events_->by_stream[id];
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
