// A GPU as a runtime::Backend.
#include "backends/cuda/auxiliary/merge.hpp"
#include "backends/cuda/backend.hpp"
#include "backends/cuda/driver/memory.hpp"
#include "backends/cuda/plan/orderer.hpp"

namespace maskl::cuda {
namespace {

class DeviceBackend final : public runtime::Backend {
 public:
  std::unique_ptr<runtime::Kernels> make_kernels(passes::Optimised program,
                                                 const runtime::KernelKey& key) const override {
    return runtime::make_reordering_kernels(std::move(program), key, {cuda::make_kernels, make_orderer, box_costs});
  }

  std::unique_ptr<runtime::BlockMasker> make_block_masker(const ir::Program& mask, Device device) const override {
    return cuda::make_block_masker(passes::optimise(mask), device);
  }

  void merge(const abi::MergeArguments& arguments, Device device, Stream stream) const override {
    cuda::merge(arguments, device, stream);
  }

  std::shared_ptr<Allocator> default_allocator() const override { return cuda::default_allocator(); }

  std::shared_ptr<runtime::TrackingAllocator> tracking(std::shared_ptr<Allocator> callers) const override {
    return std::make_shared<TrackingAllocator>(std::move(callers));
  }

  bool is_host() const override { return false; }

  void copy_to_host(void* host, const void* source, std::size_t bytes, Device device, Stream stream) const override {
    cuda::copy_to_host(host, source, bytes, device, stream);
  }

  bool is_capturing(Device device, Stream stream) const override {
    const ContextScope scope(gpu_of(device));
    return cuda::is_capturing(stream_of(stream));
  }

  void synchronize(Device device) const override { experimental::synchronize(device); }
};

}  // namespace

const runtime::Backend& backend() {
  static const auto& only = *new DeviceBackend;
  return only;
}

}  // namespace maskl::cuda
