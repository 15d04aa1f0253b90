// dQ is summed in device memory, in f32, one block of queries at a time. A block is stored as units of 16 queries by 8
// dims, each in the order that lets a warp add its accumulators with the fewest transactions.
#pragma once

#include "attention/backward/statistics.cuh"
#include "attention/store.cuh"

namespace maskl::device {

constexpr i32 unit_columns = 8;
constexpr i32 unit_sums = warp_rows * unit_columns;
/// A unit is [lane][accumulator] where one instruction adds four floats, and otherwise [accumulator][lane].
constexpr bool adds_four_at_once = instruction_set >= 90;

/// Of the unit that starts at this row and column of a block.
template <class Config>
MASKL_INLINE i32 unit_offset(i32 row, i32 column) {
  return row * Config::head_dim + column * warp_rows;
}

template <class Config>
MASKL_INLINE float* sums_at(const BackwardArguments& args, i64 block, i32 row, i32 column) {
  return args.dq_sums + block * (Config::tile_columns * Config::head_dim) + unit_offset<Config>(row, column);
}

MASKL_INLINE void add_four(u64 address, const float* four) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(four[0]), "f"(four[1]), "f"(four[2]),
               "f"(four[3])
               : "memory");
}

MASKL_INLINE bool has_unit(i32 unit, i32 begin, i32 end) {
  return unit * unit_columns >= begin && unit * unit_columns < end;
}

/// A warp adds those columns of its accumulators that lie in [begin, end).
template <i32 count>
MASKL_INLINE void add_to_sums(float* first_unit, const float (&values)[count], i32 begin, i32 end) {
  float* const mine = first_unit + (adds_four_at_once ? 4 : 1) * lane_index();
#pragma unroll
  for (i32 unit = 0; unit < count / 4; ++unit) {
    if (!has_unit(unit, begin, end)) continue;
    float* sums = mine + unit * unit_sums;
    const float* four = &values[4 * unit];
    if constexpr (adds_four_at_once) {
      add_four(reinterpret_cast<u64>(sums), four);
    } else {
#pragma unroll
      for (i32 i = 0; i < 4; ++i) {
        asm volatile("red.global.add.f32 [%0], %1;" ::"l"(sums + i * warp_size), "f"(four[i]) : "memory");
      }
    }
  }
}

/// Rows of dQ, from a corner that counts from the start of the sequence.
MASKL_INLINE RowsOut query_rows_of(const BackwardArguments& args, i32 b, i32 head, const Extent& queries,
                                   i32 first_query, i32 first_column, i32 begin, i32 end) {
  Corner at = corner_of(args.batch.q, queries, b, head, first_query);
  at.column = first_column;
  return {args.dq, at, queries.len - first_query, begin, end};
}

/// Rows `row` and `row` + 8 of a unit.
MASKL_INLINE void read_sums(const float* unit, i32 row, float (&rows)[2][unit_columns]) {
#pragma unroll
  for (i32 part = 0; part < 4; ++part) {
    const float4 loaded =
        __ldg(reinterpret_cast<const float4*>(unit) + (adds_four_at_once ? 4 * row + part : 8 * part + row));
    const float four[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
    for (i32 i = 0; i < 4; ++i) {
      const i32 holder = adds_four_at_once ? part : i;
      const i32 accumulator = adds_four_at_once ? i : part;
      rows[accumulator / 2][2 * holder + accumulator % 2] = four[i];
    }
  }
}

}  // namespace maskl::device
