#include "runtime/kernel_key.hpp"

#include <algorithm>
#include <utility>

#include "core/fail.hpp"
#include "runtime/arguments/checks.hpp"

namespace maskl::runtime {
namespace {

constexpr int largest_dim = 1 << 16;

int checked_dim(std::string_view name, std::int64_t dim) {
  if (dim < 1 || dim > largest_dim) fail(ErrorCode::argument, "{} must be 1 to {}; got {}", name, largest_dim, dim);
  return static_cast<int>(dim);
}

void check_dtypes(DType dtype, DType kv_dtype) {
  check_dtype("q", Tensor{.dtype = dtype}, {DType::bf16, DType::f16, DType::f32});
  check_dtype("k", Tensor{.dtype = kv_dtype}, {dtype, DType::e4m3});
}

std::int64_t last_size(std::string_view name, const Tensor& tensor) {
  if (tensor.rank != 3 && tensor.rank != 4) {
    fail(ErrorCode::argument, "'{}' must have 4 axes, or 3 when packed; got {}", name, tensor.rank);
  }
  return tensor.shape[tensor.rank - 1];
}

}  // namespace

KernelKey key_of(const Inputs& inputs) {
  const int head_dim = checked_dim("q's dim", last_size("q", inputs.q));
  if (last_size("k", inputs.k) != head_dim) {
    fail(ErrorCode::argument, "k's dim must be {}, as q's is; q is {} and k is {}", head_dim,
         text_of(shape_of(inputs.q)), text_of(shape_of(inputs.k)));
  }
  const int value_dim = checked_dim("v's dim", last_size("v", inputs.v));
  if (!std::ranges::equal(shape_of(inputs.v).first(inputs.v.rank - 1), shape_of(inputs.k).first(inputs.k.rank - 1))) {
    fail(ErrorCode::argument, "'v' must have k's shape {} but for its dim; got {}", text_of(shape_of(inputs.k)),
         text_of(shape_of(inputs.v)));
  }
  check_device(inputs.q.device);
  check_dtypes(inputs.q.dtype, inputs.k.dtype);
  check_dtype("v", inputs.v, {inputs.k.dtype});
  return {.device = inputs.q.device,
          .dtype = inputs.q.dtype,
          .kv_dtype = inputs.k.dtype,
          .head_dim = head_dim,
          .value_dim = value_dim,
          .paged = inputs.page_table.has_value(),
          .dropout = inputs.dropout > 0};
}

KernelKey key_of(const Signature& signature) {
  const DType kv_dtype = signature.kv_dtype.value_or(signature.dtype);
  check_device(signature.device);
  check_dtypes(signature.dtype, kv_dtype);
  const int head_dim = checked_dim("head_dim", signature.head_dim);
  const int value_dim = signature.value_dim == 0 ? head_dim : checked_dim("value_dim", signature.value_dim);
  return {.device = signature.device,
          .dtype = signature.dtype,
          .kv_dtype = kv_dtype,
          .head_dim = head_dim,
          .value_dim = value_dim,
          .paged = signature.paged,
          .dropout = signature.dropout};
}

Signature signature_for(const KernelKey& key, std::vector<ParamType> params) {
  return {.device = key.device,
          .dtype = key.dtype,
          .head_dim = key.head_dim,
          .value_dim = key.value_dim,
          .kv_dtype = key.kv_dtype,
          .paged = key.paged,
          .params = std::move(params),
          .dropout = key.dropout,
          .backward = key.backward,
          .d_params = key.d_params};
}

}  // namespace maskl::runtime
