// What of a signature is compiled into every attention kernel.
#pragma once

#include "maskl/maskl.hpp"

namespace maskl::cuda {

struct Formats {
  DType dtype;
  DType kv_dtype;
  int head_dim;  ///< Both dims are rounded up to whole 16-byte chunks, and to 8.
  int value_dim;
  bool paged;
  bool dropout;

  /// A signature that no kernel serves is an `unsupported` error.
  static Formats of(const Signature& signature);
};

}  // namespace maskl::cuda
