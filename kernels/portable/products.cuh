// A warp's matrix products, in blocks of 16 rows of mma accumulators. f32 goes by products of its split halves, and
// what tensor cores cannot take by plain multiply-adds into the same accumulators, so that everything around a product
// is shared.
#pragma once

#include "attention/softmax.cuh"
#include "portable/tile.cuh"
#include "ptx/mma.cuh"

namespace maskl::device {

/// A place along a product's depth, named as an accumulator's column is: by the lane of four that holds it, and a bit.
struct Depth {
  i32 step;
  i32 holder;
  i32 bit;  ///< Below 4.

  MASKL_INLINE i32 index() const { return step * product_depth + 8 * (bit / 2) + 2 * holder + bit % 2; }
};

/// Either factor of a product, in a tile. Its lines are the left factor's rows, or the right factor's columns: the
/// tile's rows from `first` on, or if `lines_are_columns` its columns.
template <class Tile, bool lines_are_columns>
struct TileFactor {
  static constexpr bool is_in_registers = false;
  /// The order of depths in which it loads floats without conflicts between banks.
  static constexpr bool floats_come_in_pairs = lines_are_columns;
  const Tile& tile;
  i32 first;

  /// 16 lines by 16 of depth, as four 8 x 8 matrices. A left factor's go across the lines first.
  template <bool is_left>
  MASKL_INLINE void load(i32 block, i32 step, u32 (&to)[4]) const {
    const i32 matrix = lane_index() / 8;
    const i32 line = first + block * warp_rows + 8 * (is_left ? matrix % 2 : matrix / 2);
    const i32 depth = step * product_depth + 8 * (is_left ? matrix / 2 : matrix % 2);
    if constexpr (lines_are_columns) {
      load_matrices_transposed(shared_address(&tile.at[depth + lane_index() % 8][line]), to);
    } else {
      load_matrices(shared_address(&tile.at[line + lane_index() % 8][depth]), to);
    }
  }
  MASKL_INLINE void fragment(i32 block, i32 step, u32 (&to)[4]) const { load<true>(block, step, to); }

  /// 16 lines by 8 of depth, in f32. A lane holds depths l and l + 4, or `in_pairs` 2 l and 2 l + 1 as accumulators do.
  template <bool is_left, bool in_pairs>
  MASKL_INLINE void load_floats(i32 block, i32 depth, float (&to)[4]) const {
    if constexpr (!lines_are_columns && !in_pairs) {
      const i32 matrix = lane_index() / 8;
      const i32 line = first + block * warp_rows + 8 * (is_left ? matrix % 2 : matrix / 2) + lane_index() % 8;
      u32 bits[4];
      load_matrices(shared_address(&tile.at[line][depth + 4 * (is_left ? matrix / 2 : matrix % 2)]), bits);
#pragma unroll
      for (i32 i = 0; i < 4; ++i) to[i] = __uint_as_float(bits[i]);
    } else {
      static_assert(in_pairs);
#pragma unroll
      for (i32 i = 0; i < 4; ++i) {
        const i32 line = first + block * warp_rows + row_in_warp(is_left ? i % 2 : i / 2);
        const i32 place = depth + column_of_bit(is_left ? i / 2 : i % 2);
        to[i] = lines_are_columns ? tile.at[place][line] : tile.at[line][place];
      }
    }
  }

  MASKL_INLINE float at(i32 line, Depth depth) const {
    return to_float(lines_are_columns ? tile.at[depth.index()][first + line] : tile.at[first + line][depth.index()]);
  }
  MASKL_INLINE float value(i32 block, i32 row, Depth depth) const {
    return at(block * warp_rows + row_in_warp(row), depth);
  }
};

template <class Tile>
MASKL_INLINE TileFactor<Tile, false> rows_of(const Tile& tile, i32 first) {
  return {tile, first};
}
template <class Tile>
MASKL_INLINE TileFactor<Tile, true> columns_of(const Tile& tile, i32 first) {
  return {tile, first};
}

/// One product's accumulators as the left factor of the next.
template <class Element, i32 blocks, i32 count>
struct AccumulatorFactor {
  static constexpr bool is_in_registers = true;
  static constexpr bool floats_come_in_pairs = true;
  const float (&values)[blocks][count];

  MASKL_INLINE void fragment(i32 block, i32 step, u32 (&to)[4]) const {
#pragma unroll
    for (i32 i = 0; i < 4; ++i)
      to[i] = pack<Element>(values[block][8 * step + 2 * i], values[block][8 * step + 2 * i + 1]);
  }
  template <bool is_left, bool in_pairs>
  MASKL_INLINE void load_floats(i32 block, i32 depth, float (&to)[4]) const {
#pragma unroll
    for (i32 i = 0; i < 4; ++i) to[i] = values[block][accumulator_of(i % 2, depth / 4 + i / 2)];
  }
  MASKL_INLINE float value(i32 block, i32 row, Depth depth) const {
    return __shfl_sync(all_lanes, values[block][accumulator_of(row, 4 * depth.step + depth.bit)], depth.holder, 4);
  }
};

template <class Element, i32 blocks, i32 count>
MASKL_INLINE AccumulatorFactor<Element, blocks, count> as_factor(const float (&values)[blocks][count]) {
  return {values};
}

template <i32 blocks, i32 count>
MASKL_INLINE void clear(float (&values)[blocks][count]) {
#pragma unroll
  for (i32 i = 0; i < blocks * count; ++i) values[i / count][i % count] = 0;
}

template <class Element, i32 blocks, i32 count, class Left, class Right>
MASKL_INLINE void add_mma_step(float (&d)[blocks][count], const Left& a, const Right& b, i32 step) {
  u32 left[blocks][4];
#pragma unroll
  for (i32 block = 0; block < blocks; ++block) a.fragment(block, step, left[block]);
#pragma unroll
  for (i32 group = 0; group < count / 8; ++group) {
    u32 right[4];
    b.template load<false>(group, step, right);
#pragma unroll
    for (i32 block = 0; block < blocks; ++block) {
      multiply_add<Element>(&d[block][8 * group], left[block], right[0], right[1]);
      multiply_add<Element>(&d[block][8 * group + 4], left[block], right[2], right[3]);
    }
  }
}

MASKL_INLINE float tf32_part(float value) { return __uint_as_float(__float_as_uint(value) & 0xffffe000U); }

/// With the whole value on one side, the product of the two rests is counted too.
template <bool is_left>
MASKL_INLINE u32 crossed_parts(float value) {
  const float part = tf32_part(value), rest = value - part;
  return is_left ? pack<BF16>(rest, part) : pack<BF16>(value, rest);
}

/// A left factor that many products use, so that a second tile keeps the crossed_parts() of its floats.
template <class Tile>
struct SplitFactor : TileFactor<Tile, false> {
  TileFactor<Tile, false> crossed;
};

/// Two steps of TF32, with each float cut into a high part that TF32 holds and the rest. The products of one factor's
/// high parts with the other's rests are small enough for bf16, so `crossed` makes one product of both.
struct SplitFloats {
  u32 high[2][4];
  u32 crossed[2][4];

  template <bool is_left, bool in_pairs, class Factor>
  MASKL_INLINE void load(const Factor& factor, i32 block, i32 step) {
#pragma unroll
    for (i32 half = 0; half < 2; ++half) {
      const i32 depth = step * product_depth + half * Mma<float>::depth;
      float values[4], kept[4];
      factor.template load_floats<is_left, in_pairs>(block, depth, values);
      constexpr bool is_split = requires { factor.crossed; };
      if constexpr (is_split) factor.crossed.template load_floats<is_left, in_pairs>(block, depth, kept);
#pragma unroll
      for (i32 i = 0; i < 4; ++i) {
        high[half][i] = __float_as_uint(is_split ? values[i] : tf32_part(values[i]));
        crossed[half][i] = is_split ? __float_as_uint(kept[i]) : crossed_parts<is_left>(values[i]);
      }
    }
  }
};

/// Tensor cores round their sums towards zero, which would add up along a row, so each step is summed apart.
template <i32 blocks, i32 count, class Left, class Right>
MASKL_INLINE void add_split_step(float (&d)[blocks][count], const Left& a, const Right& b, i32 step) {
  constexpr bool in_pairs = Left::floats_come_in_pairs || Right::floats_come_in_pairs;
  SplitFloats left[blocks];
#pragma unroll
  for (i32 block = 0; block < blocks; ++block) left[block].template load<true, in_pairs>(a, block, step);
#pragma unroll
  for (i32 group = 0; group < count / 8; ++group) {
    SplitFloats right;
    right.load<false, in_pairs>(b, group, step);
    float sums[blocks][8] = {};
#pragma unroll
    for (i32 i = 0; i < 4 * blocks; ++i) {
      const i32 half = i / (2 * blocks), block = i / 2 % blocks, eight = i % 2;
      const u32* crossed = &right.crossed[half][2 * eight];
      Mma<BF16>::multiply_add(&sums[block][4 * eight], left[block].crossed[half], crossed[0], crossed[1]);
    }
#pragma unroll
    for (i32 i = 0; i < 4 * blocks; ++i) {
      const i32 half = i / (2 * blocks), block = i / 2 % blocks, eight = i % 2;
      const u32* high = &right.high[half][2 * eight];
      Mma<float>::multiply_add(&sums[block][4 * eight], left[block].high[half], high[0], high[1]);
    }
#pragma unroll
    for (i32 i = 0; i < blocks * 8; ++i) d[i / 8][8 * group + i % 8] += sums[i / 8][i % 8];
  }
}

template <class Factor>
concept LoadsFloats = requires {
  Factor::floats_come_in_pairs;
};

template <i32 blocks, i32 count, class Left, class Right>
MASKL_INLINE void add_plain_step(float (&d)[blocks][count], const Left& a, const Right& b, i32 step) {
#pragma unroll 1
  for (i32 holder = 0; holder < 4; ++holder) {
#pragma unroll
    for (i32 bit = 0; bit < 4; ++bit) {
      const Depth depth{step, holder, bit};
#pragma unroll
      for (i32 block = 0; block < blocks; ++block) {
        const float left[2] = {a.value(block, 0, depth), a.value(block, 1, depth)};
#pragma unroll
        for (i32 i = 0; i < count; ++i) {
          const float right = b.at(column_of_bit(bit_of_accumulator(i)), depth);
          d[block][i] = fmaf(left[row_of_accumulator(i)], right, d[block][i]);
        }
      }
    }
  }
}

/// d += a b, over `depth`. The right factor is a TileFactor.
template <class Element, i32 depth, i32 blocks, i32 count, class Left, class Right>
MASKL_INLINE void add_product(float (&d)[blocks][count], const Left& a, const Right& b) {
  constexpr i32 steps = depth / product_depth;
  constexpr bool is_split = requires { a.crossed; };
  constexpr i32 unroll = Left::is_in_registers ? steps
                                               : (has_tensor_cores<Element> ? (steps <= 16 ? steps : 4)
                                                  : is_split                ? 4
                                                                            : 1);
  // A split's error is a few times f32's. Over very few dims it does not average out, and gradients magnify it.
  constexpr bool is_deep = Left::is_in_registers || steps > 1;
  constexpr bool splits = is_same<Element, float> && Mma<float>::exists && LoadsFloats<Left> && LoadsFloats<Right>;
#pragma unroll unroll
  for (i32 step = 0; step < steps; ++step) {
    if constexpr (has_tensor_cores<Element>) {
      add_mma_step<Element>(d, a, b, step);
    } else if constexpr (splits && is_deep) {
      add_split_step(d, a, b, step);
    } else {
      add_plain_step(d, a, b, step);
    }
  }
}

}  // namespace maskl::device
