// The decoding kernel's two products, for 16 rows by 16 keys. e4m3 is widened in registers, after ldmatrix has moved
// its bytes in pairs; queries are read, and values stored, in the order of dims that results.
#pragma once

#include "decode/copies.cuh"
#include "portable/products.cuh"

namespace maskl::device {

template <class Config>
constexpr bool widens_in_pairs = is_same<typename Config::Stored, E4M3>&& has_tensor_cores<typename Config::Element>;

/// A thread's part of its two queries, as a left factor. If registers cannot hold it, each use reads it again.
template <class Config>
class DecodeQueries {
  using Element = typename Config::Element;
  static constexpr i32 dim = Config::head_dim;

 public:
  static constexpr i32 depth = padded_columns(dim, sizeof(typename Config::Stored));
  static constexpr bool is_in_registers = has_tensor_cores<Element> && depth + 2 * Config::value_part <= 640;

  /// Clearing a spare row also makes the warp wait for its queries here. Otherwise every step would, and with them for
  /// the reads that the step has just begun.
  MASKL_INLINE void open(i32 which, const Element* row, bool is_spare) {
    rows_[which] = row;
    if constexpr (is_in_registers) {
#pragma unroll
      for (i32 i = 0; i < depth / 8; ++i) held_[2 * i + which] = read_pair(which, i) & low_bits(is_spare ? 0 : 32);
    }
  }

  MASKL_INLINE void fragment(i32, i32 step, u32 (&to)[4]) const {
#pragma unroll
    for (i32 i = 0; i < 4; ++i) to[i] = is_in_registers ? held_[4 * step + i] : read_pair(i % 2, 2 * step + i / 2);
  }
  MASKL_INLINE float value(i32, i32 row, Depth at) const {
    return at.index() < dim ? to_float(rows_[row][at.index()]) : 0;
  }

 private:
  MASKL_INLINE u32 read_pair(i32 which, i32 i) const {
    const i32 pair =
        i / 2 * 8 + (widens_in_pairs<Config> ? 2 * (lane_index() % 4) + i % 2 : lane_index() % 4 + 4 * (i % 2));
    return dim == depth || 2 * pair < dim ? __ldg(reinterpret_cast<const u32*>(rows_[which]) + pair) : 0;
  }

  const Element* rows_[2];
  u32 held_[is_in_registers ? depth / 4 : 1];
};

/// 16 rows of a StepTile as a product's right factor. Its columns are those rows, or if they are values their dims.
template <class Tile, bool are_values>
struct RowsFactor {
  const Tile& tile;
  i32 first;

  /// Two chunks of each row, as four 8 x 8 matrices.
  MASKL_INLINE void load_pair(i32 pair, u32 (&to)[4]) const {
    const i32 lane = lane_index();
    if constexpr (are_values) {
      load_matrices_transposed(tile.address(first + lane % 16, lane / 16, 2 * pair), to);
    } else {
      load_matrices(tile.address(first + lane / 16 * 8 + lane % 8, lane / 8 % 2, 2 * pair), to);
    }
  }
  template <bool is_left>
  MASKL_INLINE void load(i32 block, i32 step, u32 (&to)[4]) const {
    load_pair(are_values ? block : step, to);
  }
  MASKL_INLINE float at(i32 line, Depth depth) const {
    const i32 row = first + (are_values ? depth.index() : line);
    return to_float(tile.at[row][Tile::place_of(row, are_values ? line : depth.index())]);
  }
};

template <class Config, class Tile>
MASKL_INLINE void multiply_keys(float (&scores)[1][8], const DecodeQueries<Config>& queries, const Tile& keys,
                                i32 first_key) {
  using Element = typename Config::Element;
  const RowsFactor<Tile, false> right{keys, first_key};
  if constexpr (widens_in_pairs<Config>) {
#pragma unroll
    for (i32 pair = 0; pair < Tile::chunks / 2; ++pair) {
      u32 loaded[4];
      right.load_pair(pair, loaded);
#pragma unroll
      for (i32 i = 0; i < 4; ++i) {
        u32 left[4];
        queries.fragment(0, 2 * pair + i % 2, left);
        multiply_add<Element>(&scores[0][i / 2 * 4], left, widen<Element>(loaded[i]), widen<Element>(loaded[i] >> 16));
      }
    }
  } else if constexpr (has_tensor_cores<Element> && !DecodeQueries<Config>::is_in_registers) {
    // Unrolled further, ptxas would read all of the queries at once, and spill.
#pragma unroll 4
    for (i32 step = 0; step < Tile::columns / product_depth; ++step)
      add_mma_step<Element>(scores, queries, right, step);
  } else {
    add_product<Element, Tile::columns>(scores, queries, right);
  }
}

/// With e4m3, a chunk's even dims go to one block of accumulators and its odd dims to the next.
template <class Config, i32 count, class Tile>
MASKL_INLINE void multiply_values(float (&out)[1][count], const float (&weights)[1][8], const Tile& values,
                                  i32 first_key) {
  using Element = typename Config::Element;
  const RowsFactor<Tile, true> right{values, first_key};
  if constexpr (widens_in_pairs<Config>) {
    u32 left[4];
    pack_weights<Element>(weights[0], left);
#pragma unroll
    for (i32 pair = 0; pair < Tile::chunks / 2; ++pair) {
      u32 loaded[4];
      right.load_pair(pair, loaded);
#pragma unroll
      for (i32 i = 0; i < 4; ++i) {
        const auto parity = [&](u32 bytes) { return widen<Element>(__byte_perm(bytes, 0, i % 2 == 0 ? 0x20 : 0x31)); };
        multiply_add<Element>(&out[0][4 * (4 * pair + i)], left, parity(loaded[i / 2 * 2]),
                              parity(loaded[i / 2 * 2 + 1]));
      }
    }
  } else {
    add_product<Element, product_depth>(out, as_factor<Element>(weights), right);
  }
}

/// Writes one of a thread's two rows.
template <class Config, i32 count>
MASKL_INLINE void store_values(float* row, const float (&out)[count], i32 which) {
  constexpr bool in_pairs = widens_in_pairs<Config>;
#pragma unroll
  for (i32 block = 0; block < count / 4; ++block) {
    const i32 i = in_pairs ? block / 2 * 8 + 2 * which + block % 2 : 4 * block + 2 * which;
    const i32 column = in_pairs ? block / 2 * 16 + 4 * (lane_index() % 4) + 2 * (block % 2) : column_of_bit(2 * block);
    store_two(row + column, {out[i], out[i + (in_pairs ? 4 : 1)]});
  }
}

}  // namespace maskl::device
