// When kernels and plans' memory are given back. The emulator refuses a launch of what was unloaded, and a second free.
#include <optional>
#include <string>

#include "backends/cuda/driver/library.hpp"
#include "backends/cuda/driver/memory.hpp"
#include "backends/cuda/driver/module.hpp"
#include "maskl/experimental_streams.hpp"
#include "support/catch.hpp"

namespace maskl::cuda {
namespace {

using experimental::DeviceGraph;
using experimental::DeviceStream;

/// One that no other call has loaded, and that outlives its module.
Kernel new_kernel() {
  static int made = 0;
  const std::string name = "kernel_" + std::to_string(made++);
  return Module("extern \"C\" __global__ void " + name + "() {}", gpu_of(Device::cuda())).kernel(name.c_str());
}

void launch(const Kernel& kernel, const DeviceStream& stream) { kernel.launch({}, stream_of(stream.handle()), {}); }

}  // namespace

TEST_CASE("kernels are unloaded once their last user has gone, unless a graph captured them") {
  const ContextScope scope(gpu_of(Device::cuda()));
  const DeviceStream stream(Device::cuda());
  const Kernel kept = new_kernel();
  launch(kept, stream);
  const DeviceGraph graph(stream, [&] { launch(new_kernel(), stream); });
  const std::size_t before = Library::count();
  for (int i = 0; i < 6; ++i) {
    launch(new_kernel(), stream);
    stream.synchronize();
  }
  CHECK(Library::count() <= before + 2);
  CHECK_NOTHROW(launch(kept, stream));
  CHECK_NOTHROW(graph.replay(stream.handle()));
}

TEST_CASE("a kernel is not unloaded during a capture, nor before its stream is known to have finished") {
  const ContextScope scope(gpu_of(Device::cuda()));
  const DeviceStream stream(Device::cuda());
  const DeviceStream other(Device::cuda());
  launch(new_kernel(), other);
  const std::size_t before = Library::count();
  const DeviceGraph graph(other, [&] { launch(new_kernel(), other); });
  launch(new_kernel(), stream);
  CHECK(Library::count() == before + 2);
}

TEST_CASE("a plan's memory may go while its first stream is being captured") {
  const DeviceStream stream(Device::cuda());
  const std::size_t free = experimental::free_memory(Device::cuda());
  TrackingAllocator allocator(nullptr);
  void* data = allocator.allocate(1 << 20, Device::cuda(), stream.handle());
  const DeviceGraph graph(stream, [&] { allocator.release(data, 1 << 20, Device::cuda(), stream.handle()); });
  CHECK(experimental::free_memory(Device::cuda()) == free);
  CHECK_NOTHROW(graph.replay(stream.handle()));
}

}  // namespace maskl::cuda
