// The CPU as a runtime::Backend. This file needs no LLVM, so every build has it.
#include <array>
#include <cstdlib>
#include <cstring>

#include "abi/merge.h"
#include "backends/cpu/audit.hpp"
#include "backends/cpu/backend.hpp"
#include "core/floats.hpp"

namespace maskl::cpu {
namespace {

class Heap final : public Allocator {
 public:
  void* allocate(std::size_t bytes, Device /*device*/, Stream /*stream*/) override {
    return std::aligned_alloc(runtime::workspace_alignment, runtime::aligned_size(bytes));
  }
  void release(void* data, std::size_t /*bytes*/, Device /*device*/, Stream /*stream*/) noexcept override {
    std::free(data);
  }
};

class HostRow {
 public:
  HostRow(const abi::MergeTensor& tensor, const abi::MergeArguments& arguments, abi::u32 row)
      : tensor_(tensor),
        dtype_(std::array{DType::f16, DType::bf16, DType::f32}[tensor.format]),
        start_(start_of(tensor, arguments, row)) {}

  float get(int d) const { return load_float(tensor_.data, dtype_, start_ + d * tensor_.dim_stride); }
  void set(int d, float value) const { store_float(tensor_.data, dtype_, start_ + d * tensor_.dim_stride, value); }

 private:
  const abi::MergeTensor& tensor_;
  DType dtype_;
  std::int64_t start_;
};

class HostBackend final : public runtime::Backend {
 public:
  std::unique_ptr<runtime::Kernels> make_kernels(passes::Optimised program,
                                                 const runtime::KernelKey& kernel_key) const override {
    std::unique_ptr<runtime::Kernels> kernels = cpu::make_kernels(program, kernel_key);
    return audited(std::move(kernels), std::move(program), kernel_key);
  }

  std::unique_ptr<runtime::BlockMasker> make_block_masker(const ir::Program& mask, Device /*device*/) const override {
    return cpu::make_block_masker(mask);
  }

  void merge(const abi::MergeArguments& arguments, Device /*device*/, Stream /*stream*/) const override {
    for (abi::u32 row = 0; row < arguments.rows; ++row) {
      const abi::MergeWeights weights = weights_of(arguments, row);
      const HostRow first(arguments.first.out, arguments, row);
      const HostRow second(arguments.second.out, arguments, row);
      const HostRow merged(arguments.merged.out, arguments, row);
      for (int d = 0; d < arguments.dim; ++d) merged.set(d, weighted_sum(weights, first.get(d), second.get(d)));
      if (arguments.merged.lse.data != nullptr) lse_of(arguments.merged, arguments, row) = weights.lse;
    }
  }

  std::shared_ptr<Allocator> default_allocator() const override { return std::make_shared<Heap>(); }

  std::shared_ptr<runtime::TrackingAllocator> tracking(std::shared_ptr<Allocator> /*callers*/) const override {
    return nullptr;
  }

  bool is_host() const override { return true; }

  void copy_to_host(void* host, const void* source, std::size_t bytes, Device /*device*/,
                    Stream /*stream*/) const override {
    std::memcpy(host, source, bytes);
  }

  bool is_capturing(Device /*device*/, Stream /*stream*/) const override { return false; }
  void synchronize(Device /*device*/) const override {}
};

}  // namespace

const runtime::Backend& backend() {
  static const auto& only = *new HostBackend;
  return only;
}

}  // namespace maskl::cpu
