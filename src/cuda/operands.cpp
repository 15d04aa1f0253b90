#include "cuda/operands.hpp"

#include "core/fail.hpp"

namespace maskl::cuda {
namespace {

void check_rows(const char* name, const runtime::Rows& rows, std::int64_t heads, DType dtype) {
  if (rows.outer_count == 0 || rows.row_count == 0) return;
  if (rows.dim_stride != 1) {
    fail(ErrorCode::unsupported, "on a GPU, the last axis of {} must be contiguous, but its stride is {}", name,
         rows.dim_stride);
  }
  if (reinterpret_cast<std::uintptr_t>(rows.data) % 16 != 0) {
    fail(ErrorCode::unsupported, "on a GPU, {} must start at a multiple of 16 bytes, but its address is {}", name,
         rows.data);
  }
  const auto step = static_cast<std::int64_t>(16 / size_of(dtype));
  for (const auto& [count, stride] :
       {std::pair{rows.outer_count, rows.outer_stride}, {heads, rows.head_stride}, {rows.row_count, rows.row_stride}}) {
    if (count > 1 && (stride < 0 || stride % step != 0)) {
      fail(ErrorCode::unsupported,
           "on a GPU, the strides of {} must be multiples of {} elements and not negative, but one is {}", name, step,
           stride);
    }
  }
}

}  // namespace

void check_operands(const runtime::Operands& operands, const abi::Batch& batch, const Formats& formats) {
  check_rows("q", operands.q, batch.heads, formats.dtype);
  check_rows("k", operands.k, batch.kv_heads, formats.kv_dtype);
  check_rows("v", operands.v, batch.kv_heads, formats.kv_dtype);
  check_rows("out", operands.out, batch.heads, formats.dtype);
}

void check_gradients(const runtime::GradientOperands& gradients, const abi::Batch& batch, const Formats& formats) {
  check_rows("d_out", gradients.d_out, batch.heads, formats.dtype);
  check_rows("dq", gradients.dq, batch.heads, formats.dtype);
  check_rows("dk", gradients.dk, batch.kv_heads, formats.dtype);
  check_rows("dv", gradients.dv, batch.kv_heads, formats.dtype);
}

}  // namespace maskl::cuda
