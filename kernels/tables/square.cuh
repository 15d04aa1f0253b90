// A warp's square of a table, 32 queries by 32 keys, as its threads hold it. A thread has four queries, 8 apart, and
// eight keys in a row, so that it can load and store them whole. The warp also has a square of floats in shared memory.
#pragma once

#include "abi/tables.h"
#include "attention/lane.cuh"
#include "language/reads.cuh"

namespace maskl::device {

constexpr i32 square_blocks = square_tokens / warp_rows;
constexpr i32 thread_queries = 4;
constexpr i32 thread_keys = 8;
using SquareAccumulators = float[square_blocks][square_tokens / 2];
using SharedSquare = float[square_tokens][square_tokens];

MASKL_INLINE i32 query_in_square(i32 which) { return row_in_warp(0) + 8 * which; }
MASKL_INLINE i32 first_key_in_square() { return Lane().index % QuadLayout::row_lanes * thread_keys; }
/// The row of a tile of K or V that a key must have, for accumulators to come in that order.
MASKL_INLINE u32 row_of_key(u32 key) { return (key & ~30U) | (key & 6) << 2 | (key >> 2 & 6); }

/// Eight values as memory has them.
template <class Entry>
struct alignas(16) EightEntries {
  static constexpr i32 chunks = sizeof(Entry) / 2;
  u32 words[4 * chunks];

  template <class Value>
  static MASKL_INLINE EightEntries of(Value value) {
    EightEntries eight;
#pragma unroll
    for (i32 i = 0; i < 4 * chunks; ++i) {
      if constexpr (HalfFloat<Entry>) {
        eight.words[i] = pack<Entry>(value(2 * i), value(2 * i + 1));
      } else {
        eight.words[i] = __float_as_uint(value(i));
      }
    }
    return eight;
  }

  MASKL_INLINE float operator[](i32 i) const {
    if constexpr (HalfFloat<Entry>) {
      return i % 2 == 0 ? unpack<Entry>(words[i / 2]).x : unpack<Entry>(words[i / 2]).y;
    } else {
      return __uint_as_float(words[i]);
    }
  }

  MASKL_INLINE void load(const Entry* from, bool exists) {
#pragma unroll
    for (i32 i = 0; i < chunks; ++i) {
      const uint4 chunk = exists ? __ldg(reinterpret_cast<const uint4*>(from) + i) : uint4{};
      words[4 * i] = chunk.x, words[4 * i + 1] = chunk.y, words[4 * i + 2] = chunk.z, words[4 * i + 3] = chunk.w;
    }
  }
  MASKL_INLINE void store(Entry* to) const {
#pragma unroll
    for (i32 i = 0; i < chunks; ++i)
      reinterpret_cast<uint4*>(to)[i] = {words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
  }
};

template <class Entry>
MASKL_INLINE EightEntries<Entry> sums_of_query(const SquareAccumulators& sums, i32 which) {
  return EightEntries<Entry>::of([&](i32 key) { return sums[which / 2][accumulator_of(which % 2, key)]; });
}

MASKL_INLINE void share_sums(const SquareAccumulators& sums, SharedSquare& shared) {
  __syncwarp();
#pragma unroll
  for (i32 which = 0; which < thread_queries; ++which)
    sums_of_query<float>(sums, which).store(&shared[query_in_square(which)][first_key_in_square()]);
  __syncwarp();
}

template <class Entry>
MASKL_INLINE void take_entries(const SharedSquare& shared, EightEntries<Entry> (&entries)[thread_queries]) {
  __syncwarp();
#pragma unroll
  for (i32 which = 0; which < thread_queries; ++which) {
    const auto eight =
        *reinterpret_cast<const EightEntries<float>*>(&shared[query_in_square(which)][first_key_in_square()]);
    entries[which] = EightEntries<Entry>::of([&](i32 key) { return eight[key]; });
  }
  __syncwarp();
}

}  // namespace maskl::device
