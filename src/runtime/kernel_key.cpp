#include "runtime/kernel_key.hpp"

#include <algorithm>
#include <utility>

#include "abi/scaled_rows.h"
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
  check_dtype("q", Tensor{.dtype = dtype}, {DType::bf16, DType::f16, DType::f32, DType::e4m3});
  if (dtype == DType::e4m3 && kv_dtype != dtype) {
    fail(ErrorCode::argument, "'q' holds e4m3, so 'k' must too; got {}", name_of(kv_dtype));
  }
  if (kv_dtype == DType::u8) return;
  check_dtype("k", Tensor{.dtype = kv_dtype}, {dtype, DType::e4m3, DType::e5m2});
}

std::int64_t last_size(std::string_view name, const Tensor& tensor) {
  if (tensor.rank != 3 && tensor.rank != 4) {
    fail(ErrorCode::argument, "'{}' must have 4 axes, or 3 when packed; got {}", name, tensor.rank);
  }
  return tensor.shape[tensor.rank - 1];
}

void check_scaled_rows(DType dtype, int head_dim, std::int64_t k_dim, int value_dim) {
  namespace row = abi::scaled_row;
  if (dtype == DType::bf16 && head_dim == row::dim && k_dim == row::bytes && value_dim == row::values) return;
  fail(ErrorCode::argument,
       "a 'k' of u8 holds MLA's fp8 rows, so it needs bf16 queries of dim {}, its own dim {} and v's {}; got {} of dim "
       "{}, "
       "{} and {}",
       row::dim, row::bytes, row::values, name_of(dtype), head_dim, k_dim, value_dim);
}

int dim_of_queries(const Inputs& inputs) {
  const int front = checked_dim("q's dim", last_size("q", inputs.q));
  if (!inputs.q_tail) return front;
  const Tensor& tail = *inputs.q_tail;
  const int rest = checked_dim("q_tail's dim", last_size("q_tail", tail));
  if (!std::ranges::equal(shape_of(tail).first(tail.rank - 1), shape_of(inputs.q).first(inputs.q.rank - 1))) {
    fail(ErrorCode::argument, "'q_tail' must have q's shape {} but for its dim; got {}", text_of(shape_of(inputs.q)),
         text_of(shape_of(tail)));
  }
  check_dtype("q_tail", tail, {inputs.q.dtype});
  return checked_dim("q's dim with q_tail's", front + rest);
}

}  // namespace

KernelKey key_of(const Inputs& inputs) {
  const int head_dim = dim_of_queries(inputs);
  const std::int64_t k_dim = last_size("k", inputs.k);
  if (k_dim != head_dim && inputs.k.dtype != DType::u8) {
    fail(ErrorCode::argument, "k's dim must be {}, as q's is{}; q is {} and k is {}", head_dim,
         inputs.q_tail ? " with q_tail's" : "", text_of(shape_of(inputs.q)), text_of(shape_of(inputs.k)));
  }
  const int value_dim = checked_dim("v's dim", last_size("v", inputs.v));
  if (!std::ranges::equal(shape_of(inputs.v).first(inputs.v.rank - 1), shape_of(inputs.k).first(inputs.k.rank - 1))) {
    fail(ErrorCode::argument, "'v' must have k's shape {} but for its dim; got {}", text_of(shape_of(inputs.k)),
         text_of(shape_of(inputs.v)));
  }
  check_device(inputs.q.device);
  check_dtypes(inputs.q.dtype, inputs.k.dtype);
  if (inputs.k.dtype == DType::u8) check_scaled_rows(inputs.q.dtype, head_dim, k_dim, value_dim);
  check_dtype("v", inputs.v, {inputs.k.dtype});
  return {.device = inputs.q.device,
          .dtype = output_dtype(inputs.q.dtype),
          .q_dtype = inputs.q.dtype,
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
  if (kv_dtype == DType::u8) check_scaled_rows(signature.dtype, head_dim, abi::scaled_row::bytes, value_dim);
  return {.device = signature.device,
          .dtype = output_dtype(signature.dtype),
          .q_dtype = signature.dtype,
          .kv_dtype = kv_dtype,
          .head_dim = head_dim,
          .value_dim = value_dim,
          .paged = signature.paged,
          .dropout = signature.dropout};
}

Signature signature_for(const KernelKey& key, std::vector<ParamType> params) {
  return {.device = key.device,
          .dtype = key.q_dtype,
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
