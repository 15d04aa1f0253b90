// What of a KernelKey is compiled into every attention kernel.
#pragma once

#include "maskl/maskl.hpp"
#include "runtime/kernel_key.hpp"

namespace maskl::cuda {

struct Formats {
  DType dtype;
  DType kv_dtype;
  int head_dim;  ///< Both dims are rounded up to whole 16-byte chunks, and to 8.
  int value_dim;
  bool paged;
  bool dropout;

  /// A KernelKey that no kernel serves is an `unsupported` error.
  static Formats of(const runtime::KernelKey& key);
};

}  // namespace maskl::cuda
