#include "backends/cuda/codegen/formats.hpp"

#include "abi/launch.h"
#include "core/fail.hpp"

namespace maskl::cuda {

Formats Formats::of(const runtime::KernelKey& key) {
  constexpr int widest_keys = 576;
  constexpr int widest_values = 512;
  const bool has_scaled_rows = key.kv_dtype == DType::u8;
  const DType kv_dtype = has_scaled_rows ? DType::bf16 : key.kv_dtype;
  if (key.head_dim > widest_keys || key.value_dim > widest_values) {
    fail(ErrorCode::unsupported, "on a GPU, the head dim is at most {} and the value dim at most {}; got {} and {}",
         widest_keys, widest_values, key.head_dim, key.value_dim);
  }
  const int multiple = is_float8(kv_dtype) ? 16 : 8;
  return {key.dtype,
          kv_dtype,
          abi::round_up(key.head_dim, multiple),
          abi::round_up(key.value_dim, multiple),
          key.paged,
          key.dropout,
          key.q_dtype,
          key.order != runtime::TokenOrder::callers,
          has_scaled_rows};
}

}  // namespace maskl::cuda
