// What of a KernelKey is compiled into every attention kernel.
#pragma once

#include <string>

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
  DType q_dtype = dtype;
  bool ordered = false;          ///< Rows are slots, as abi/order.h has them.
  bool has_scaled_rows = false;  ///< MLA's fp8 rows, which kernels address as bf16 and widen to it.

  /// What the source of a module that reaches the caller's rows starts with.
  std::string prologue() const { return ordered ? "#define MASKL_ORDERED_ROWS\n" : ""; }

  /// A KernelKey that no kernel serves is an `unsupported` error.
  static Formats of(const runtime::KernelKey& key);
};

}  // namespace maskl::cuda
