// A call's tensors, as every attention kernel takes them.
#pragma once

#include <algorithm>

#include "abi/forward.h"
#include "runtime/call.hpp"
#include "runtime/tensor_order.hpp"

namespace maskl::cuda {

inline abi::Strided strided(const runtime::Rows& rows) {
  const runtime::TensorOrder order = rows.order != nullptr ? *rows.order : runtime::TensorOrder{};
  return {rows.data,  rows.outer_stride, rows.head_stride,    rows.row_stride,
          order.rows, order.padding,     box_tokens_of(order)};
}
inline abi::Scales scales_of(const runtime::Scales& scales) {
  return {scales.data, scales.sequence_stride, scales.head_stride, scales.value};
}
inline abi::Sinks sinks_of(const runtime::Sinks& sinks) {
  return {sinks.data, sinks.stride, static_cast<abi::i32>(size_of(sinks.dtype)), sinks.dtype == DType::bf16};
}

inline abi::Results results_of(const runtime::Operands& operands) {
  return {strided(operands.out), strided(operands.lse), sinks_of(operands.sinks), operands.has_non_finite};
}

inline abi::Pages pages_of(const runtime::Operands& operands) {
  return {operands.pages.data, operands.pages.sequence_stride, operands.pages.page_stride,
          static_cast<abi::i32>(std::max<std::int64_t>(operands.k.row_count, 1)),
          static_cast<abi::i32>(operands.k.outer_count)};
}

inline void set_operands(abi::ForwardOperands& arguments, const runtime::Operands& operands) {
  arguments = {strided(operands.q),
               strided(operands.k),
               strided(operands.v),
               results_of(operands),
               pages_of(operands),
               scales_of(operands.q_scale),
               scales_of(operands.k_scale),
               scales_of(operands.v_scale),
               operands.dropout,
               operands.scale,
               {},
               strided(operands.q_tail)};
}

}  // namespace maskl::cuda
