// Kernels move 16 bytes at a time. A tensor whose strides, address or dim do not allow that is copied to one that does.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "abi/launch.h"
#include "backends/cuda/codegen/formats.hpp"
#include "backends/cuda/driver/module.hpp"
#include "runtime/backend.hpp"

namespace maskl::cuda {

/// For one call. It changes the operands that it is given to point at the copies.
class Staging {
 public:
  /// The module of the kernel that copies, and that kernel.
  static std::string source();
  static Kernel kernel_in(const Module& module, const Gpu& /*gpu*/) { return module.kernel("maskl_restride"); }

  Staging(const runtime::KernelKey& key, const Formats& formats, const abi::Batch& batch)
      : key_(key), formats_(formats), batch_(batch) {}

  /// Queries in two parts are joined, unless the kernels `read_tails` and these ones suit them.
  void add_forward(runtime::Operands& operands, bool read_tails);
  void add_backward(runtime::Operands& operands, runtime::GradientOperands& gradients);

  /// False when every tensor can be used as it is.
  bool is_needed() const { return count_ > 0; }
  void copy_in(const Kernel& kernel, runtime::Scratch& scratch, CUstream stream);
  void copy_back(const Kernel& kernel, CUstream stream) const;

 private:
  struct Form {
    int heads;
    int dim;
    int kernel_dim;
    DType dtype;
  };
  struct Use {
    bool reads;
    bool writes;
  };
  struct Copy {
    runtime::Rows* operand;
    abi::RestrideArguments inwards;
    Use use;
  };

  Form keys(int heads, DType dtype) const { return {heads, key_.head_dim, formats_.head_dim, dtype}; }
  Form values(int heads, DType dtype) const { return {heads, key_.value_dim, formats_.value_dim, dtype}; }
  void add_inputs(runtime::Operands& operands);
  void add_parted_queries(runtime::Operands& operands, bool read_tails);
  void add(runtime::Rows& tensor, const Form& form, Use use);
  void add_copy(runtime::Rows& tensor, const Form& form, Use use, std::int64_t outers);

  const runtime::KernelKey& key_;
  const Formats& formats_;
  const abi::Batch& batch_;
  std::array<Copy, 8> copies_;
  std::size_t count_ = 0;
  std::optional<abi::RestrideArguments::Side> tail_;  ///< It goes to the end of the first copy's rows.
};

}  // namespace maskl::cuda
