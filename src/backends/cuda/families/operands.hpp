// A call's tensors, as every attention kernel takes them.
#pragma once

#include <algorithm>

#include "abi/forward.h"
#include "runtime/call.hpp"

namespace maskl::cuda {

inline abi::Strided strided(const runtime::Rows& rows) {
  return {rows.data, rows.outer_stride, rows.head_stride, rows.row_stride};
}
inline abi::PerHead per_head(const runtime::PerHead& values) { return {values.data, values.stride, values.value}; }

inline abi::Results results_of(const runtime::Operands& operands) {
  return {strided(operands.out), strided(operands.lse), per_head(operands.sinks), operands.has_non_finite};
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
               per_head(operands.k_scale),
               per_head(operands.v_scale),
               operands.dropout,
               operands.scale,
               {}};
}

}  // namespace maskl::cuda
