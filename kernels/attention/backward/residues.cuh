// Where a score gives all of a row's keys a huge penalty, its log-sum-exp has lost the logarithm of the sum to
// rounding, and the weights that follow from it do not add up to 1. This pass sums them for such rows, and notes the
// correction.
#pragma once

#include "attention/backward/turns.cuh"
#include "plan/tile_bits.cuh"
#include "plan/transposed.cuh"
#include "ptx/mma.cuh"

namespace maskl::device {

/// Whether rounding this shift could show in gradients of that type.
template <class Element>
MASKL_INLINE bool is_coarse(float shift) {
  constexpr float fine_below = is_same<Element, float> ? 256 : (is_same<Element, F16> ? 4096 : 32768);
  return fabsf(shift) >= fine_below && fabsf(shift) < infinity();
}

/// A warp sums the weights of 16 queries, 16 keys at a time and straight from device memory.
template <class Config, class Mask, class Score>
class WeightSums {
  using Element = typename Config::Element;
  static constexpr i32 bits = warp_rows / QuadLayout::row_lanes;
  static constexpr i32 chunks = chunks_in<Element>(Config::head_dim);

 public:
  MASKL_INLINE WeightSums(const BackwardArguments& args, const typename Mask::Data& mask,
                          const typename Score::Data& score, const QueryBlock& block, i32 first)
      : args_(args),
        mask_(mask),
        score_(score),
        block_(block),
        first_(first),
        c_(context_of(args.batch, block.b, block.head, block.sequence)),
        statistics_(statistics_of<Config>(args, block.number)) {}

  MASKL_INLINE void run() {
    const Keepers keepers(args_.plan, c_.b, c_.h, block_.index);
#pragma unroll 1
    for (i32 tile = 0; tile < ceil_div(c_.sequence.kv.len, Config::tile_rows); ++tile) {
      if (!keepers.keeps(tile)) continue;
      const i32 end = min((tile + 1) * Config::tile_rows, c_.sequence.kv.len);
#pragma unroll 1
      for (i32 key = tile * Config::tile_rows; key < end; key += warp_rows) add_keys(key, keepers.drops(tile));
    }
#pragma unroll
    for (i32 bit = 0; bit < bits; ++bit) finish(first_ + column_of_bit(bit), sums_[bit]);
  }

 private:
  MASKL_INLINE void add_keys(i32 first_key, bool is_partial) {
    const i32 first_query = block_.index * Config::tile_columns + first_;
    PairBits kept{all_lanes, all_lanes};
    if (is_partial) kept = evaluate_strip<Transposed<Mask>, warp_rows>(mask_, transposed(c_), first_key, first_query);
    kept.keep_rows(c_.sequence.kv.len - first_key);
    float products[2 * bits] = {};
    multiply(first_key, products);

    const auto head = Score::head(score_, c_);
    const Positions positions(c_.sequence.kv.offset + first_key, c_.sequence.q.offset + first_query);
#pragma unroll(Score::is_large ? 1 : 2 * bits)
    for (i32 i = 0; i < 2 * bits; ++i) {
      const i32 row = row_of_accumulator(i), bit = bit_of_accumulator(i);
      const auto score = Score::derive(score_, c_, head, Score::query(score_, c_, head, positions.of_bit(bit)),
                                       Score::key(score_, c_, head, positions.of_row(row)),
                                       -positions.distance(row, bit), products[i] * args_.scale);
      const float shift = statistics_.shift[first_ + column_of_bit(bit)];
      if (kept.has(row, bit)) sums_[bit] += fast_exp2((score.value + shift) * log2_e);
    }
  }

  /// Rows past the end repeat the last.
  MASKL_INLINE void multiply(i32 first_key, float (&products)[2 * bits]) const {
    const Extent& keys = c_.sequence.kv;
    const Corner k_at = corner_of(args_.batch.kv, keys, c_.b, c_.h / (c_.heads / c_.kv_heads), 0);
    const auto load = [](const Element* row, i32 chunk) {
      return chunk < chunks ? __ldg(reinterpret_cast<const uint4*>(row) + chunk) : uint4{};
    };
    const auto key = [&](i32 row) { return row_of<Element>(args_.k, k_at, min(first_key + row, keys.len - 1)); };
    const auto query = [&](i32 row) { return row_of<Element>(args_.q, block_.at, min(first_ + row, block_.rows - 1)); };
#pragma unroll 2
    for (i32 first = 0; first < chunks; first += has_tensor_cores<Element> ? QuadLayout::row_lanes : 1) {
      if constexpr (has_tensor_cores<Element>) {
        // The order of the dims does not matter, as long as both factors have the same.
        const i32 chunk = first + lane_index() % QuadLayout::row_lanes;
        const uint4 upper = load(key(row_in_warp(0)), chunk), lower = load(key(row_in_warp(1)), chunk);
        const u32 left[8] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
#pragma unroll
        for (i32 half = 0; half < 2; ++half) {
          const uint4 right = load(query(row_in_warp(half)), chunk);
          multiply_add<Element>(products + 4 * half, left, right.x, right.y);
          multiply_add<Element>(products + 4 * half, left + 4, right.z, right.w);
        }
      } else {
#pragma unroll
        for (i32 i = 0; i < 2 * bits; ++i) {
          products[i] = add_dot<Element>(load(key(row_in_warp(row_of_accumulator(i))), first),
                                         load(query(column_of_bit(bit_of_accumulator(i))), first), products[i]);
        }
      }
    }
  }

  MASKL_INLINE void finish(i32 query, float sum) const {
#pragma unroll
    for (i32 step = QuadLayout::row_lanes; step < warp_size; step *= 2) sum += __shfl_xor_sync(all_lanes, sum, step);
    const float shift = statistics_.shift[query];
    const float residue = -fast_log2(sum + __expf(value_for(args_.results.sinks, c_.h) + shift));
    // More than rounding explains means that the log-sum-exp covers other keys too, as in ring attention.
    const bool is_rounding = is_coarse<Element>(shift) && fabsf(residue) <= fabsf(shift) * 0x1p-21F;
    if (!is_rounding || row_in_warp(0) != 0) return;
    statistics_.residue[query] = residue;
    statistics_.is_corrected = 1;
  }

  const BackwardArguments& args_;
  const typename Mask::Data& mask_;
  const typename Score::Data& score_;
  const QueryBlock& block_;
  const i32 first_;  ///< In the block.
  const Context c_;
  StatisticsFor<Config>& statistics_;
  float sums_[bits] = {};
};

/// Any number of blocks. A lane looks at 16 queries, and its warp takes those that need it.
template <class Config, class Mask, class Score>
MASKL_INLINE void residues_kernel(const BackwardArguments& args, const typename Mask::Data& mask,
                                  const typename Score::Data& score) {
  constexpr i32 strips = Config::tile_columns / warp_rows;
  const i32 slots = args.query_blocks.slots;
  const i64 all_strips = static_cast<i64>(args.batch.heads) * slots * strips;
  const i32 warps = static_cast<i32>(gridDim.x) * (backward_pass_threads / warp_size);
  let_next_kernel_start();
  wait_for_previous_kernel();
  for (i64 first = warp_index() * gridDim.x + blockIdx.x; first < all_strips; first += i64{warps} * warp_size) {
    const i64 mine = first + i64{warps} * lane_index();
    bool is_needed = false;
    if (mine < all_strips) {
      const float* shifts = statistics_of<Config>(args, mine / strips).shift + mine % strips * warp_rows;
#pragma unroll
      for (i32 i = 0; i < warp_rows / 4; ++i) {
        const float4 four = reinterpret_cast<const float4*>(shifts)[i];
        const auto coarse = [](float shift) { return is_coarse<typename Config::Element>(shift); };
        is_needed |= coarse(four.x) || coarse(four.y) || coarse(four.z) || coarse(four.w);
      }
    }
    for (u32 needed = __ballot_sync(all_lanes, is_needed); needed != 0; needed &= needed - 1) {
      const i64 strip = __shfl_sync(all_lanes, mine, __ffs(static_cast<i32>(needed)) - 1);
      const i32 number = static_cast<i32>(strip / strips);
      const QueryBlock block(args, number / slots, number % slots);
      WeightSums<Config, Mask, Score>(args, mask, score, block, static_cast<i32>(strip % strips) * warp_rows).run();
    }
  }
}

}  // namespace maskl::device
