// How a warp turns 64 x 128 bytes of a table into a plan's bits, with wide loads along whichever axis is contiguous.
// `test` takes four bytes, and gives 0x80 in place of each one that passes and 0 for the others. Bits past the band's
// `rows` and `columns` are arbitrary. A load is made whole if any of its bytes is wanted.
#pragma once

#include "ptx/fragments.cuh"

namespace maskl::device {

constexpr i32 band_rows = 64;
constexpr i32 band_strips = band_rows / warp_rows;
constexpr i32 band_words = 2 * band_strips;
/// The bytes of one load, to which it must be aligned.
constexpr i32 bytes_along_rows = 16;
constexpr i32 bytes_down_columns = 8;

/// The rows of PairBits, for one strip after another.
struct BandBits {
  u32 words[band_words];
};

MASKL_INLINE u32 nonzero_bytes(u32 bytes) { return (((bytes & 0x7f7f7f7fU) + 0x7f7f7f7fU) | bytes) & 0x80808080U; }

/// Byte i of lane j in a quad becomes byte j of lane i.
MASKL_INLINE u32 transpose_in_quad(u32 bytes) {
  bytes = __byte_perm(bytes, __shfl_xor_sync(all_lanes, bytes, 1), (lane_index() & 1) != 0 ? 0x3715 : 0x6240);
  return __byte_perm(bytes, __shfl_xor_sync(all_lanes, bytes, 2), (lane_index() & 2) != 0 ? 0x3276 : 0x5410);
}

/// Word i of quad j becomes word j of quad i.
MASKL_INLINE void transpose_between_quads(u32 (&words)[band_words]) {
#pragma unroll
  for (i32 step = 1; step < band_words; step *= 2) {
    const bool is_upper = (row_in_warp(0) & step) != 0;
#pragma unroll
    for (i32 i = 0; i < band_words; ++i) {
      if ((i & step) != 0) continue;
      const u32 got = __shfl_xor_sync(all_lanes, is_upper ? words[i] : words[i | step], step * QuadLayout::row_lanes);
      words[i] = is_upper ? got : words[i];
      words[i | step] = is_upper ? words[i | step] : got;
    }
  }
}

/// A quad reads a row. Each lane makes, of its 32 columns, one byte of every lane's word.
template <class Test>
MASKL_INLINE BandBits read_along_rows(const unsigned char* first, i32 row_stride, i32 rows, i32 columns, Test test) {
  constexpr i32 batch = 4;
  const i32 last_load = (columns - 1) & -bytes_along_rows;
  const i32 mine = lane_index() % QuadLayout::row_lanes * 2 * bytes_along_rows;
  const unsigned char* const lefts = first + min(mine, last_load);
  const unsigned char* const rights = first + min(mine + bytes_along_rows, last_load);
  const auto interleave = [&](u32 a, u32 b, u32 c, u32 d) {
    return test(a) >> 6 | test(b) >> 4 | test(c) >> 2 | test(d);
  };
  BandBits band{};
#pragma unroll
  for (i32 word = 0; word < band_words; word += batch) {
    if (word > 0 && 8 * word >= rows) break;
    uint4 left[batch], right[batch];
#pragma unroll
    for (i32 i = 0; i < batch; ++i) {
      const i64 offset = static_cast<i64>(min(row_in_warp(word + i), rows - 1)) * row_stride;
      left[i] = __ldg(reinterpret_cast<const uint4*>(lefts + offset));
      right[i] = __ldg(reinterpret_cast<const uint4*>(rights + offset));
    }
#pragma unroll
    for (i32 i = 0; i < batch; ++i) {
      // Byte n of these eight has columns n, n + 8, n + 16 and n + 24 in its odd bits.
      const u32 low = interleave(left[i].x, left[i].z, right[i].x, right[i].z);
      const u32 high = interleave(left[i].y, left[i].w, right[i].y, right[i].w);
      band.words[word + i] = transpose_in_quad(__byte_perm(low, high, 0x6420) >> 1 | __byte_perm(low, high, 0x7531));
    }
  }
  return band;
}

/// A lane reads eight rows of each of its own columns.
template <class Test>
MASKL_INLINE BandBits read_down_columns(const unsigned char* first, i32 column_stride, i32 rows, i32 columns,
                                        Test test) {
  constexpr i32 batch = 16;
  first += min(row_in_warp(0) * bytes_down_columns, (rows - 1) & -bytes_down_columns);
  u32 bytes[2][4] = {};  // Byte n of [i][j] is byte j of the word for row 4 * i + n.
#pragma unroll
  for (i32 bit = 0; bit < warp_size; bit += batch) {
    if (bit > 0 && bit * words_per_query >= columns) break;
    uint2 loaded[batch];
#pragma unroll
    for (i32 i = 0; i < batch; ++i) {
      const i64 offset = static_cast<i64>(min(column_of_bit(bit + i), columns - 1)) * column_stride;
      loaded[i] = __ldg(reinterpret_cast<const uint2*>(first + offset));
    }
#pragma unroll
    for (i32 i = 0; i < batch; ++i) {
      bytes[0][(bit + i) / 8] += test(loaded[i].x) >> (7 - i % 8);
      bytes[1][(bit + i) / 8] += test(loaded[i].y) >> (7 - i % 8);
    }
  }
  BandBits band;
#pragma unroll
  for (i32 word = 0; word < band_words; word += 2) {
    const u32(&four)[4] = bytes[word / 4];
    const u32 pick = word % 4 == 0 ? 0x5140 : 0x7362;
    const u32 low = __byte_perm(four[0], four[1], pick), high = __byte_perm(four[2], four[3], pick);
    band.words[word] = __byte_perm(low, high, 0x5410);
    band.words[word + 1] = __byte_perm(low, high, 0x7632);
  }
  transpose_between_quads(band.words);
  return band;
}

}  // namespace maskl::device
