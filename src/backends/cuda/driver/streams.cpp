#include <cstring>

#include "backends/cuda/driver/driver.hpp"
#include "maskl/experimental_streams.hpp"

namespace maskl::experimental {
namespace {

using cuda::check;
using cuda::ContextScope;
using cuda::driver;
using cuda::gpu_of;

std::shared_ptr<CUgraph_st> capture(CUstream stream, const std::function<void()>& work) {
  check(driver().StreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL), "begin a capture");
  CUgraph graph = nullptr;
  try {
    work();
  } catch (...) {
    if (driver().StreamEndCapture(stream, &graph) == CUDA_SUCCESS) driver().GraphDestroy(graph);
    throw;
  }
  check(driver().StreamEndCapture(stream, &graph), "end a capture");
  return {graph, driver().GraphDestroy};
}

}  // namespace

DeviceStream::DeviceStream(Device device) : device_(device) {
  if (device == Device::cpu()) return;
  const ContextScope scope(gpu_of(device));
  CUstream stream = nullptr;
  check(driver().StreamCreate(&stream, CU_STREAM_NON_BLOCKING), "create a stream");
  handle_ = cuda::owned(gpu_of(device), stream, driver().StreamDestroy);
}

void DeviceStream::copy(void* to, const void* from, std::size_t bytes) const {
  if (bytes == 0) return;
  if (device_ == Device::cpu()) {
    std::memcpy(to, from, bytes);
    return;
  }
  const ContextScope scope(gpu_of(device_));
  check(driver().MemcpyAsync(cuda::address_of(to), cuda::address_of(from), bytes, cuda::stream_of(handle())), "copy");
}

void DeviceStream::synchronize() const {
  if (device_ == Device::cpu()) return;
  const ContextScope scope(gpu_of(device_));
  check(driver().StreamSynchronize(cuda::stream_of(handle())), "finish the stream's work");
}

DeviceGraph::DeviceGraph(const DeviceStream& stream, std::function<void()> work) {
  if (stream.device() == Device::cpu()) {
    replay_ = [kept = std::move(work)](Stream) { kept(); };
    return;
  }
  const cuda::Gpu& gpu = gpu_of(stream.device());
  const ContextScope scope(gpu);
  CUgraphExec executable = nullptr;
  check(driver().GraphInstantiateWithFlags(&executable, capture(cuda::stream_of(stream.handle()), work).get(), 0),
        "instantiate a graph");
  replay_ = [&gpu, graph = cuda::owned(gpu, executable, driver().GraphExecDestroy)](Stream on) {
    const ContextScope replaying(gpu);
    check(driver().GraphLaunch(graph.get(), cuda::stream_of(on)), "replay a graph");
  };
}

bool is_capturing(Device device, Stream stream) {
  if (device == Device::cpu()) return false;
  const ContextScope scope(gpu_of(device));
  return cuda::is_capturing(cuda::stream_of(stream));
}

std::size_t free_memory(Device gpu) {
  const ContextScope scope(gpu_of(gpu));
  std::size_t free = 0;
  std::size_t total = 0;
  check(driver().MemGetInfo(&free, &total), "measure its memory");
  return free;
}

}  // namespace maskl::experimental
