// The decoding kernel's two products, for 16 rows by a multiple of 16 keys. fp8 is widened in registers, after ldmatrix
// has moved its bytes in pairs; queries are read, and values stored, in the order of dims that results. It becomes f16
// wherever it can, since that takes one instruction for two values, and bf16 takes four.
#pragma once

#include "decode/copies.cuh"
#include "portable/products.cuh"

namespace maskl::device {

template <class Config>
constexpr bool widens_in_pairs = Float8<typename Config::Stored>&& has_tensor_cores<typename Config::Element>;

/// Whether a thread's registers can hold its part of two queries, beside their sums.
template <class Config>
constexpr bool holds_queries =
    has_tensor_cores<typename Config::Element>&& padded_columns(Config::head_dim, sizeof(typename Config::Stored)) +
        2 * Config::value_part
    <= 640;

/// Where a block's threads keep their parts instead.
template <class Config>
using ParkedQueries =
    uint4[padded_columns(Config::head_dim, sizeof(typename Config::Stored)) / product_depth][Config::warps * warp_size];

/// A thread's part of its two queries, as a left factor. If it is neither held nor parked, each use reads it again.
template <class Config, bool is_parked = false>
class DecodeQueries {
  using Element = typename Config::Element;
  using Query = typename Config::Query;
  static constexpr i32 dim = Config::head_dim;

 public:
  static constexpr i32 depth = padded_columns(dim, sizeof(typename Config::Stored));
  static constexpr bool is_in_registers = holds_queries<Config> && !is_parked;
  static constexpr bool is_read_once = is_in_registers || is_parked;
  /// Whether bf16 is kept as f16, at a scale that rescale() makes up for.
  static constexpr bool is_narrowed = widens_in_pairs<Config> && is_read_once && is_same<Element, BF16>;

  MASKL_INLINE explicit DecodeQueries(ParkedQueries<Config>* parked = nullptr) : parked_(parked) {}

  /// Called by a whole warp. Clearing a spare row also makes the warp wait for its queries here. Otherwise every step
  /// would, and with them for the reads that the step has just begun.
  MASKL_INLINE void open(i32 which, const Query* row, bool is_spare) {
    rows_[which] = row;
    factors_[which] = 1;
    if constexpr (is_read_once) {
      u32 pairs[depth / 8];
#pragma unroll
      for (i32 i = 0; i < depth / 8; ++i) pairs[i] = read_pair(which, i) & low_bits(is_spare ? 0 : 32);
      if constexpr (is_narrowed) factors_[which] = narrow(pairs);
#pragma unroll
      for (i32 i = 0; i < depth / 8; ++i) {
        if constexpr (is_parked) {
          (&(*parked_)[i / 2][threadIdx.x].x)[i % 2 * 2 + which] = pairs[i];
        } else {
          held_[2 * i + which] = pairs[i];
        }
      }
    }
  }

  MASKL_INLINE void fragment(i32, i32 step, u32 (&to)[4]) const {
    if constexpr (is_parked) {
      const uint4 four = (*parked_)[step][threadIdx.x];
      to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
    } else {
#pragma unroll
      for (i32 i = 0; i < 4; ++i) to[i] = is_in_registers ? held_[4 * step + i] : read_pair(i % 2, 2 * step + i / 2);
    }
  }
  MASKL_INLINE float value(i32, i32 row, Depth at) const {
    return at.index() < dim ? to_float(rows_[row][at.index()]) : 0;
  }

  /// For an open row, whose keys are of fp8.
  MASKL_INLINE void scale_by(i32 which, float factor) { factors_[which] *= factor; }
  template <i32 count>
  MASKL_INLINE void rescale(float (&products)[count]) const {
    scale_rows(products, factors_);
  }

 private:
  MASKL_INLINE u32 read_pair(i32 which, i32 i) const {
    const i32 pair =
        i / 2 * 8 + (widens_in_pairs<Config> ? 2 * (lane_index() % 4) + i % 2 : lane_index() % 4 + 4 * (i % 2));
    const bool exists = dim == depth || 2 * pair < dim;
    if constexpr (Float8<Query>) {
      return widen<Element, Query>(exists ? __ldg(reinterpret_cast<const unsigned short*>(rows_[which]) + pair) : 0);
    } else {
      return exists ? __ldg(reinterpret_cast<const u32*>(rows_[which]) + pair) : 0;
    }
  }

  /// A power of two takes the row's largest element to the top of f16's range, where all down to 2^-31 of it are exact.
  /// Returns its inverse.
  static MASKL_INLINE float narrow(u32 (&pairs)[depth / 8]) {
    constexpr u32 fraction_bits = 23, bias = 127, top = 14;
    float largest = 0;
#pragma unroll
    for (const u32 pair : pairs) {
      const float2 two = unpack<BF16>(pair);
      largest = fmaxf(largest, fmaxf(fabsf(two.x), fabsf(two.y)));
    }
    const u32 exponent = min(max(__float_as_uint(max_over_row(largest)) >> fraction_bits, top + 1), 2 * bias);
    const float factor = __uint_as_float((2 * bias + top - exponent) << fraction_bits);
#pragma unroll
    for (u32& pair : pairs) {
      const float2 two = unpack<BF16>(pair);
      pair = pack<F16>(two.x * factor, two.y * factor);
    }
    return __uint_as_float((exponent - top) << fraction_bits);
  }

  ParkedQueries<Config>* const parked_;
  const Query* rows_[2];
  u32 held_[is_in_registers ? depth / 4 : 1];
  float factors_[2] = {1, 1};
};

/// A StepTile's rows from `first` on, as a product's right factor. Its columns are those rows, or if they are values
/// their dims.
template <class Tile, bool are_values>
struct RowsFactor {
  const Tile& tile;
  i32 first;

  /// Two chunks of each row in a group of 16, as four 8 x 8 matrices.
  MASKL_INLINE void load_pair(i32 group, i32 pair, u32 (&to)[4]) const {
    const i32 lane = lane_index();
    const u32 offset = group * product_depth * sizeof(tile.at[0]);
    if constexpr (are_values) {
      load_matrices_transposed(tile.address(first + lane % 16, lane / 16, 2 * pair) + offset, to);
    } else {
      load_matrices(tile.address(first + lane / 16 * 8 + lane % 8, lane / 8 % 2, 2 * pair) + offset, to);
    }
  }
  template <bool is_left>
  MASKL_INLINE void load(i32 block, i32 step, u32 (&to)[4]) const {
    load_pair(are_values ? step : block, are_values ? block : step, to);
  }
  MASKL_INLINE float at(i32 line, Depth depth) const {
    const i32 row = first + (are_values ? depth.index() : line);
    return to_float(tile.at[row][Tile::place_of(row, are_values ? line : depth.index())]);
  }
};

/// Of four fp8 values. Taken apart so, the upper two cost the conversion no shift.
template <class Element, class Stored>
MASKL_INLINE u32 widen_half(u32 bytes, i32 half) {
  unsigned short halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(bytes));
  return widen<Element, Stored>(halves[half]);
}

/// `bytes` is the whole depth of a right factor's fragment.
template <class Element, class Stored>
MASKL_INLINE void multiply_widened(float* d, const u32* left, u32 bytes) {
  multiply_add<Element>(d, left, widen_half<Element, Stored>(bytes, 0), widen_half<Element, Stored>(bytes, 1));
}

/// `scores` starts as zeros.
template <class Config, bool is_parked, i32 count, class Tile>
MASKL_INLINE void multiply_keys(float (&scores)[1][count], const DecodeQueries<Config, is_parked>& queries,
                                const Tile& keys, i32 first_key) {
  using Element = typename Config::Element;
  using Stored = typename Config::Stored;
  const RowsFactor<Tile, false> right{keys, first_key};
  if constexpr (widens_in_pairs<Config>) {
#pragma unroll
    for (i32 pair = 0; pair < Tile::chunks / 2; ++pair) {
#pragma unroll
      for (i32 group = 0; group < count / 8; ++group) {
        u32 loaded[4];
        right.load_pair(group, pair, loaded);
#pragma unroll
        for (i32 half = 0; half < 2; ++half) {
          u32 left[4];
          queries.fragment(0, 2 * pair + half, left);
#pragma unroll
          for (i32 eight = 0; eight < 2; ++eight) {
            float* d = &scores[0][8 * group + 4 * eight];
            if constexpr (DecodeQueries<Config, is_parked>::is_narrowed) {
              multiply_widened<F16, Stored>(d, left, loaded[2 * eight + half]);
            } else {
              multiply_widened<Element, Stored>(d, left, loaded[2 * eight + half]);
            }
          }
        }
      }
    }
    queries.rescale(scores[0]);
  } else if constexpr (has_tensor_cores<Element> && !holds_queries<Config>) {
    // Unrolled further, ptxas would read all of the queries at once, and spill.
#pragma unroll 4
    for (i32 step = 0; step < Tile::columns / product_depth; ++step)
      add_mma_step<Element>(scores, queries, right, step);
  } else {
    add_product<Element, Tile::columns>(scores, queries, right);
  }
}

/// With fp8, a chunk's even dims go to one block of accumulators and its odd dims to the next.
template <class Config, i32 count, i32 weight_count, class Tile>
MASKL_INLINE void multiply_values(float (&out)[1][count], const float (&weights)[1][weight_count], const Tile& values,
                                  i32 first_key) {
  using Element = typename Config::Element;
  using Stored = typename Config::Stored;
  const RowsFactor<Tile, true> right{values, first_key};
  if constexpr (widens_in_pairs<Config>) {
    u32 left[weight_count / 2];
    pack_weights<F16>(weights[0], left);
#pragma unroll
    for (i32 group = 0; group < weight_count / 8; ++group) {
#pragma unroll
      for (i32 pair = 0; pair < Tile::chunks / 2; ++pair) {
        u32 loaded[4];
        right.load_pair(group, pair, loaded);
#pragma unroll
        for (i32 i = 0; i < 4; ++i) {
          const auto parity = [&](u32 bytes) { return widen_half<F16, Stored>(__byte_perm(bytes, 0, 0x3120), i % 2); };
          multiply_add<F16>(&out[0][4 * (4 * pair + i)], &left[4 * group], parity(loaded[i / 2 * 2]),
                            parity(loaded[i / 2 * 2 + 1]));
        }
      }
    }
  } else {
    add_product<Element, 2 * weight_count>(out, as_factor<Element>(weights), right);
  }
}

/// Calls visit(column, low, high) for each two neighbouring sums of one of a thread's rows.
template <class Config, class Sum, i32 count, class Visit>
MASKL_INLINE void for_each_value_pair(Sum (&out)[count], i32 which, Visit visit) {
  constexpr bool in_pairs = widens_in_pairs<Config>;
#pragma unroll
  for (i32 block = 0; block < count / 4; ++block) {
    const i32 i = in_pairs ? block / 2 * 8 + 2 * which + block % 2 : 4 * block + 2 * which;
    const i32 column = in_pairs ? block / 2 * 16 + 4 * (lane_index() % 4) + 2 * (block % 2) : column_of_bit(2 * block);
    visit(column, out[i], out[i + (in_pairs ? 4 : 1)]);
  }
}

}  // namespace maskl::device
