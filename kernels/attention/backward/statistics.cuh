// What backward knows of each query before it starts, a block of queries at a time.
#pragma once

#include "abi/backward.h"
#include "plan/tiling.cuh"

namespace maskl::device {

template <i32 queries, bool has_score>
struct alignas(16) Statistics {
  float shift[queries];  ///< Minus the log-sum-exp: in bits without a score, else natural.
  float delta[queries];  ///< dO . O - dLSE
  i32 keepers;           ///< The key tiles that keep the block.
  u32 is_corrected;      ///< With a score: whether any residue is not 0.
  u32 has_passes;        ///< Whether passes clear its sums and turn them into dQ.
  u32 unused;

  MASKL_INLINE const float* residues(i32 /*first*/) const { return nullptr; }
  MASKL_INLINE bool has_residues() const { return false; }
};

template <i32 queries>
struct Statistics<queries, true> : Statistics<queries, false> {
  float residue[queries];  ///< What rounding took from the shift, in bits. See residues.cuh.

  MASKL_INLINE const float* residues(i32 first) const { return residue + first; }
  MASKL_INLINE bool has_residues() const { return this->is_corrected != 0; }
};

template <class Config>
using StatisticsFor = Statistics<Config::tile_columns, Config::has_score>;

/// Numbers the blocks of queries, for their sums and statistics.
template <u32 size>
MASKL_INLINE i64 query_block(const BackwardArguments& args, i32 b, i32 h, const Extent& queries, u32 query) {
  const Tiling& blocks = args.query_blocks;
  const i32 first = args.batch.q.starts != nullptr ? queries.start / size + b : b * blocks.per_sequence;
  return h * blocks.slots + first + query / size;
}

template <class Config>
MASKL_INLINE StatisticsFor<Config>& statistics_of(const BackwardArguments& args, i64 block) {
  return reinterpret_cast<StatisticsFor<Config>*>(args.statistics)[block];
}

/// The other way: a whole warp finds what a number stands for.
struct QueryBlock {
  i32 b;
  i32 head;
  i32 index;  ///< Within its sequence.
  Sequence sequence;
  Corner at;
  i32 rows;  ///< That exist, or more; not positive for an unused slot.
  i64 number;

  MASKL_INLINE QueryBlock(const BackwardArguments& args, i32 h, i32 slot) : head(h) {
    const Batch& batch = args.batch;
    const Piece piece = piece_at(batch.sequences, batch.q, args.query_blocks, slot);
    b = piece.b;
    index = piece.index;
    sequence = sequence_of(batch, b);
    const i32 first = index * args.query_blocks.size;
    at = corner_of(batch.q, sequence.q, b, head, first);
    rows = first >= 0 ? sequence.q.len - first : 0;
    number = static_cast<i64>(head) * args.query_blocks.slots + slot;
  }
};

template <class Element>
MASKL_INLINE constexpr i32 chunks_in(i32 columns) {
  return columns * sizeof(Element) / sizeof(uint4);
}

template <class Element>
MASKL_INLINE float add_dot(uint4 a, uint4 b, float sum) {
  const auto add = [&](u32 x, u32 y) {
    if constexpr (is_same<Element, float>) {
      sum = fmaf(__uint_as_float(x), __uint_as_float(y), sum);
    } else {
      sum = fmaf(unpack<Element>(x).x, unpack<Element>(y).x, fmaf(unpack<Element>(x).y, unpack<Element>(y).y, sum));
    }
  };
  add(a.x, b.x), add(a.y, b.y), add(a.z, b.z), add(a.w, b.w);
  return sum;
}

}  // namespace maskl::device
