// Streams and CUDA graphs, for programs that link no CUDA library. On the CPU all work happens at once, so one program
// serves both devices. These names may change in any release.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "maskl/maskl.hpp"

namespace maskl::experimental {

/// It does not wait for the default stream.
class MASKL_API DeviceStream {
 public:
  explicit DeviceStream(Device device);

  Device device() const { return device_; }
  Stream handle() const { return handle_.get(); }

  /// Queues a copy. Either side may be host or device memory.
  void copy(void* to, const void* from, std::size_t bytes) const;
  void synchronize() const;

 private:
  Device device_;
  std::shared_ptr<void> handle_;
};

class MASKL_API DeviceGraph {
 public:
  /// Captures what `work` queues on the stream, without running it. The CPU keeps `work`, and calls it at each replay.
  DeviceGraph(const DeviceStream& stream, std::function<void()> work);

  void replay(Stream stream) const { replay_(stream); }

 private:
  std::function<void(Stream)> replay_;
};

/// Whether work on the stream now goes into a CUDA graph.
MASKL_API bool is_capturing(Device device, Stream stream);

/// The bytes of a GPU that no process holds.
MASKL_API std::size_t free_memory(Device gpu);

}  // namespace maskl::experimental
