#include "backends/cuda/codegen/formats.hpp"

#include "abi/launch.h"
#include "core/fail.hpp"

namespace maskl::cuda {

Formats Formats::of(const Signature& signature) {
  constexpr int widest_keys = 576;
  constexpr int widest_values = 512;
  const DType kv_dtype = signature.kv_dtype.value_or(signature.dtype);
  if (signature.head_dim > widest_keys || signature.value_dim > widest_values) {
    fail(ErrorCode::unsupported, "on a GPU, the head dim is at most {} and the value dim at most {}; got {} and {}",
         widest_keys, widest_values, signature.head_dim, signature.value_dim);
  }
  const int multiple = kv_dtype == DType::e4m3 ? 16 : 8;
  return {signature.dtype,
          kv_dtype,
          abi::round_up(signature.head_dim, multiple),
          abi::round_up(signature.value_dim, multiple),
          signature.paged,
          signature.dropout};
}

}  // namespace maskl::cuda
