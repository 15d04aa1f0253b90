#include "backends/cuda/auxiliary/permuter.hpp"

#include <algorithm>
#include <array>

#include "backends/cuda/codegen/program.hpp"
#include "backends/cuda/driver/deferred.hpp"
#include "compiler/schedule/cost.hpp"

namespace maskl::cuda {
namespace {

/// A thread for each slot.
constexpr int block_threads = abi::slot_alignment;

class DevicePermuter final : public runtime::Permuter {
 public:
  explicit DevicePermuter(const runtime::KernelKey& key)
      : costs_(box_costs(key)),
        gpu_(gpu_of(key.device)),
        kernel_(permuter_source, [](const Module& module, const Gpu&) { return module.kernel("maskl_permute"); }) {}

  schedule::BoxCosts costs() const override { return costs_; }

  void prepare() const override {
    const ContextScope scope(gpu_);
    load_missing({&kernel_}, gpu_);
  }
  bool is_prepared() const override { return kernel_.is_loaded(); }

  void copy(const abi::PermuteArguments& arguments, const runtime::Queue& queue) const override {
    if (!is_prepared()) prepare();
    const ContextScope scope(gpu_);
    const std::int64_t rows = std::int64_t{arguments.sequences} * arguments.heads * arguments.lattice.slots;
    kernel_->launch({rows / block_threads, block_threads}, stream_of(queue.stream), {&arguments});
  }

 private:
  schedule::BoxCosts costs_;
  const Gpu& gpu_;
  Deferred<Kernel> kernel_;
};

}  // namespace

std::string permuter_source() {
  return emit_file(std::array<std::string_view, 1>{"auxiliary/permute.cuh"},
                   emit_entry("maskl_permute", block_threads, std::array<std::string, 1>{"PermuteArguments args"},
                              "permute_kernel(args)"));
}

// Of an H100. Other cards have about the same ratio between computing and moving, which is what decides.
schedule::BoxCosts box_costs(const runtime::KernelKey& key) {
  constexpr double multiprocessors = 132;
  constexpr double copied_bytes_per_microsecond = 1.35e6;
  constexpr double square = 128 * 128;
  constexpr double without_tensor_cores = 10;
  const double dims = key.head_dim + key.value_dim;
  const double products = schedule::product_microseconds(2 * square * dims);
  // At narrow dims the softmax takes longer than the products that should hide it.
  const double tile =
      key.dtype == DType::f32 ? without_tensor_cores * products : std::max(products, 0.55 + 0.47 * products);
  const double pair = tile / square / multiprocessors;
  return {.tiles = {{128, pair}, {64, pair * (key.value_dim <= 128 ? 1.35 : 1.9)}},
          .row_microseconds = dims * static_cast<double>(size_of(key.dtype)) / copied_bytes_per_microsecond,
          .fixed_microseconds = 20};
}

std::unique_ptr<runtime::Permuter> make_permuter(const runtime::KernelKey& key) {
  return std::make_unique<DevicePermuter>(key);
}

}  // namespace maskl::cuda
