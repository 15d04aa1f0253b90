// From a warp's accumulators straight to a tensor's rows.
#pragma once

#include "attention/softmax.cuh"

namespace maskl::device {

/// Where 16 rows of accumulators go. Of them, only the first `rows` rows, and the columns in [begin, end), are stored.
struct RowsOut {
  const Strided& tensor;
  Corner at;
  i32 rows;
  i32 begin;
  i32 end;
};

/// Narrow values first trade places between neighbouring lanes, so that each store fills whole 32-byte sectors.
template <class Element, i32 count>
MASKL_INLINE void store_directly(const float (&values)[count], const float (&factors)[2], const RowsOut& out) {
  const bool is_odd = lane_index() % 2 != 0;
#pragma unroll
  for (i32 row = 0; row < 2; ++row) {
    Element* to = row_of<Element>(out.tensor, out.at, row_in_warp(row));
    const auto store = [&](i32 column, auto some) {
      if (row_in_warp(row) < out.rows && column >= out.begin && column < out.end) {
        *reinterpret_cast<decltype(some)*>(to + column) = some;
      }
    };
#pragma unroll
    for (i32 bit = 0; bit < count / 2; bit += 4) {
      const auto scaled = [&](i32 i) { return values[accumulator_of(row, bit + i)] * factors[row]; };
      if constexpr (is_same<Element, float>) {
        store(column_of_bit(bit), float2{scaled(0), scaled(1)});
        store(column_of_bit(bit + 2), float2{scaled(2), scaled(3)});
      } else {
        const u32 near = pack<Element>(scaled(0), scaled(1));
        const u32 far = pack<Element>(scaled(2), scaled(3));
        const u32 traded = __shfl_xor_sync(all_lanes, is_odd ? near : far, 1);
        store(column_of_bit(bit) + (is_odd ? 6 : 0), is_odd ? uint2{traded, far} : uint2{near, traded});
      }
    }
  }
}

}  // namespace maskl::device
