// Device memory that outlives the call which made it.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <utility>

#include "backends/cuda/driver/driver.hpp"
#include "core/fork.hpp"
#include "runtime/backend.hpp"

namespace maskl::cuda {

class TrackingAllocator final : public runtime::TrackingAllocator {
 public:
  /// The caller's own allocator gets its block back on the stream that took it. Without one, the block comes from the
  /// default allocator and goes back on a stream of its own, because by then the first may be gone, or being captured.
  explicit TrackingAllocator(std::shared_ptr<Allocator> callers) : callers_(std::move(callers)) {}

  void* allocate(std::size_t bytes, Device device, Stream stream) override;
  void release(void* data, std::size_t bytes, Device device, Stream stream) noexcept override;
  void note_use(Stream stream) override;

 private:
  Allocator& source() const;

  std::shared_ptr<Allocator> callers_;
  Device device_{};
  Stream home_ = nullptr;
  bool returns_home_ = true;
  Mutex mutex_;
  /// Events rather than streams, because a stream may be destroyed before the block is released.
  std::map<StreamId, CUevent> last_uses_;
};

}  // namespace maskl::cuda
