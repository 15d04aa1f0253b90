// Which thread holds which element of a matrix product's result, and what a matrix unit must say of itself.
#pragma once

#include "ptx/common.cuh"

namespace maskl::device {

/// A warp holds 16 rows. Four neighbouring lanes share two of them, 8 apart, and each has two of every eight columns.
/// A thread numbers its rows 0 and 1, and its columns by `bit`. mma.sync and wgmma both give this layout.
struct QuadLayout {
  static constexpr i32 thread_rows = 2;
  static constexpr i32 row_lanes = 4;
};

__host__ __device__ constexpr i32 row_of_accumulator(i32 i) { return (i / 2) % 2; }
__host__ __device__ constexpr i32 bit_of_accumulator(i32 i) { return 2 * (i / 4) + i % 2; }
__host__ __device__ constexpr i32 accumulator_of(i32 row, i32 bit) { return 4 * (bit / 2) + 2 * row + bit % 2; }
MASKL_INLINE i32 row_in_warp(i32 which) { return lane_index() / QuadLayout::row_lanes + 8 * which; }
MASKL_INLINE i32 column_of_bit(i32 bit) { return 8 * (bit / 2) + 2 * (lane_index() % QuadLayout::row_lanes) + bit % 2; }

/// Mma<Element> or Wgmma<Element>. They have no default, so an element type that was forgotten fails to compile.
template <class Unit>
concept MatrixUnit = Unit::depth >
0 && Unit::Layout::thread_rows > 0;

/// The softmax, the plan's bits and the epilogues are written for this layout. A unit with another brings its own.
template <class Unit>
concept GivesQuads = MatrixUnit<Unit> && is_same<typename Unit::Layout, QuadLayout>;

}  // namespace maskl::device
