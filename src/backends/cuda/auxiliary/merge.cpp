#include "backends/cuda/auxiliary/merge.hpp"

#include <map>
#include <mutex>

#include "abi/launch.h"
#include "backends/cuda/driver/module.hpp"
#include "core/fork.hpp"
#include "core/lazy.hpp"

namespace maskl::cuda {
namespace {

constexpr int rows_per_block = 8;

const Lazy<Kernel>& kernel_on(Device device) {
  static Mutex mutex;
  static auto& kernels = *new std::map<int, Lazy<Kernel>>;
  const std::scoped_lock lock(mutex);
  return kernels[device.index];
}

}  // namespace

void merge(const abi::MergeArguments& arguments, Device device, Stream stream) {
  const Gpu& gpu = gpu_of(device);
  const ContextScope scope(gpu);
  const Kernel& kernel =
      kernel_on(device).get([&] { return std::make_unique<Kernel>(Module(merge_source, gpu).kernel("maskl_merge")); });
  kernel.launch({(arguments.rows + rows_per_block - 1) / rows_per_block, rows_per_block * abi::warp_size},
                stream_of(stream), {&arguments});
}

}  // namespace maskl::cuda
