// The sums in device memory that blocks add a row's gradient to. Floats depend on the order of their additions. Exact
// sums do not: a first run of the kernel finds each row's greatest addend, and a second adds in fixed point.
#pragma once

#include "abi/key_major.h"
#include "attention/softmax.cuh"
#include "language/exact_sums.cuh"
#include "ptx/async.cuh"

namespace maskl::device {

/// Of the row at `at`.
MASKL_INLINE i32 index_in(const RowSums& sums, Corner at) {
  return (at.outer * sums.rows + at.row) * sums.heads + at.head;
}

/// The power of two that an exact sum counts in. Addends then have 32 bits, so that 2^31 of them fit.
MASKL_INLINE i32 unit_of_row(u32 greatest) { return static_cast<i32>(greatest >> 23) - 126 - 32; }

template <i32 dim, i32 count, class Add>
MASKL_INLINE void for_each_group(i32 which, i32 first_column, const float (&values)[count], Add add) {
  constexpr i32 columns = round_up(dim, product_depth);
#pragma unroll
  for (i32 group = 0; group < count / 8; ++group) {
    if (columns % list_tile_keys != 0 && first_column + group * product_depth >= columns) continue;
    const auto value = [&](i32 i) { return values[accumulator_of(which, 4 * group + i)]; };
    const float four[4] = {value(0), value(1), value(2), value(3)};
    add(first_column + group * product_depth, four);
  }
}

template <i32 dim, i32 count>
MASKL_INLINE void add_exactly(const RowSums& sums, i32 index, i32 which, i32 first_column,
                              const float (&values)[count]) {
  if (sums.data == nullptr) {
    // As bits, a NaN is the greatest.
    u32 greatest = 0;
    for_each_group<dim>(which, first_column, values, [&](i32, const float(&four)[4]) {
#pragma unroll
      for (const float value : four) greatest = max(greatest, __float_as_uint(fabsf(value)));
    });
    greatest = max(greatest, __shfl_xor_sync(all_lanes, greatest, 1));
    greatest = max(greatest, __shfl_xor_sync(all_lanes, greatest, 2));
    if (index >= 0 && lane_index() % QuadLayout::row_lanes == 0) atomicMax(sums.greatest + index, greatest);
  } else if (index >= 0) {
    const double factor = power_of_two(-unit_of_row(__ldg(sums.greatest + index)));
    u64* row =
        static_cast<u64*>(sums.data) + i64{index} * round_up(dim, product_depth) + lane_index() % QuadLayout::row_lanes;
    for_each_group<dim>(which, first_column, values, [&](i32 column, const float(&four)[4]) {
#pragma unroll
      for (i32 i = 0; i < 4; ++i) atomicAdd(row + column + 4 * i, static_cast<u64>(__double2ll_rn(four[i] * factor)));
    });
  }
  __syncwarp();
}

/// Adds a warp's accumulators, which begin at `first_column`, to the rows with those indices. Negative ones get
/// nothing. Sums that `are_passing` are not added to again for a long while.
template <class Config, i32 dim, bool are_passing = false, i32 count>
MASKL_INLINE void add_to_rows(const RowSums& sums, const i32 (&indices)[2], i32 first_column,
                              const float (&values)[count]) {
#pragma unroll
  for (i32 which = 0; which < 2; ++which) {
    if (Config::is_exact && sums.greatest != nullptr) {
      add_exactly<dim>(sums, indices[which], which, first_column, values);
    } else if (indices[which] >= 0 && (!Config::is_exact || sums.data != nullptr)) {
      float* row =
          static_cast<float*>(sums.data) + i64{indices[which]} * round_up(dim, product_depth) + 2 * column_of_bit(0);
      for_each_group<dim>(which, first_column, values, [&](i32 column, const float(&four)[4]) {
        if constexpr (are_passing) {
          asm volatile("red.global.add.L2::cache_hint.v4.f32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(row + column),
                       "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]), "l"(static_cast<u64>(Eviction::first)));
        } else if constexpr (instruction_set >= 90) {
          asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(row + column), "f"(four[0]), "f"(four[1]),
                       "f"(four[2]), "f"(four[3]));
        } else {
#pragma unroll
          for (i32 i = 0; i < 4; ++i) atomicAdd(row + column + i, four[i]);
        }
      });
    }
  }
  __syncwarp();
}

/// What lane `lane` of a row's four has added to a group of 16 columns, whose first sum is number `first`.
template <class Config>
MASKL_INLINE float4 sums_of_lane(const RowSums& sums, i32 index, i64 first, i32 lane) {
  if (!Config::is_exact || sums.greatest == nullptr) {
    return reinterpret_cast<const float4*>(static_cast<const float*>(sums.data) + first)[lane];
  }
  const float greatest = __uint_as_float(sums.greatest[index]);
  const double unit = greatest < infinity() ? power_of_two(unit_of_row(sums.greatest[index])) : greatest - greatest;
  const i64* mine = static_cast<const i64*>(sums.data) + first + lane;
  const auto sum = [&](i32 i) { return static_cast<float>(static_cast<double>(mine[4 * i]) * unit); };
  return {sum(0), sum(1), sum(2), sum(3)};
}

}  // namespace maskl::device
