// What both families' forward kernels do for a warp's 16 queries of one head, besides the products and the softmax.
// `first_row` and `first_column` count from the start of the sequence.
#pragma once

#include "abi/forward.h"
#include "attention/dropout_pattern.cuh"
#include "attention/row_scores.cuh"
#include "attention/store.cuh"

namespace maskl::device {

/// Calls drop(i) for each accumulator whose weight is dropped. Scaling the others is left to finish_rows().
template <i32 count, class Drop>
MASKL_INLINE void for_each_dropped(const DropoutPattern<true>& pattern, const Context& c, i32 first_row,
                                   i32 first_column, Drop drop) {
  const Positions positions(c.sequence.q.offset + first_row, c.sequence.kv.offset + first_column);
  const u32 query_words[2] = {pattern.query(positions.of_row(0)), pattern.query(positions.of_row(1))};
  // The eight lanes that hold the same columns share out their keys' words.
  constexpr i32 my_bits = (count / 2 + 7) / 8;
  u32 my_words[my_bits];
#pragma unroll
  for (i32 i = 0; i < my_bits; ++i) my_words[i] = pattern.key(positions.of_bit(row_in_warp(0) * my_bits + i));
#pragma unroll
  for (i32 bit = 0; bit < count / 2; ++bit) {
    const u32 key_word = __shfl_sync(all_lanes, my_words[bit % my_bits], bit / my_bits * 4 + lane_index() % 4);
#pragma unroll
    for (i32 row = 0; row < 2; ++row) {
      if (!pattern.keeps(query_words[row], key_word)) drop(accumulator_of(row, bit));
    }
  }
}

template <i32 count>
MASKL_INLINE void apply_dropout(const Dropout& dropout, const Context& c, i32 first_row, i32 first_column,
                                float (&weights)[count]) {
  for_each_dropped<count>({dropout, c}, c, first_row, first_column, [&](i32 i) { weights[i] = 0; });
}

/// What products of queries and keys are multiplied by.
template <class Config>
MASKL_INLINE float scale_for(const ForwardArguments& args, i32 b, i32 kv_head) {
  return Float8<typename Config::Stored> ? product_scale(args, b, kv_head) : args.scale;
}

/// A weight of zero does not cancel a NaN or an infinity, so a masked value may have spoiled these sums. It spoils its
/// column in every row of the product, so one row of each thread tells.
template <i32 count>
MASKL_INLINE void report_non_finite(const Results& results, const float (&sums)[count]) {
  float even = sums[0], odd = sums[1];
#pragma unroll
  for (i32 i = 4; i < count; i += 4) even += sums[i], odd += sums[i + 1];
  if (!(fabsf(even + odd) < infinity()) && results.has_non_finite != nullptr) *results.has_non_finite = 1;
}

struct FinishedRows {
  float factors[2];  ///< Turn accumulated values into outputs.
  float lse[2];

  /// Of the four lanes that share two rows, the first two write one each. Only the first `rows` exist.
  MASKL_INLINE void store_lse(const Strided& tensor, Corner at, i32 rows) const {
    const i32 which = lane_index() % 4;
    if (tensor.data != nullptr && which < 2 && row_in_warp(which) < rows) {
      *row_of<float>(tensor, at, row_in_warp(which)) = which == 0 ? lse[0] : lse[1];
    }
  }
};

template <class Config, class Score>
MASKL_INLINE FinishedRows finish_rows(const ForwardArguments& args, i32 b, i32 head, i32 kv_head,
                                      const OnlineSoftmax& softmax) {
  const float sink = value_for(args.results.sinks, head);
  const float unit = unit_of_scores<Score>(scale_for<Config>(args, b, kv_head));
  RowResult results[2];
#pragma unroll
  for (i32 row = 0; row < 2; ++row)
    results[row] = finish_row(softmax.reference[row] * unit, sum_over_row(softmax.sums[row]));
  if (sink != -infinity()) {
    results[0] = with_sink(results[0], sink);
    results[1] = with_sink(results[1], sink);
  }
  FinishedRows finished;
#pragma unroll
  for (i32 row = 0; row < 2; ++row) {
    RowResult& result = results[row];
    if constexpr (Float8<typename Config::Stored>) result.factor *= value_for(args.v_scale, b, kv_head);
    if constexpr (Config::dropout) result.factor *= args.dropout.kept_scale;
    finished.factors[row] = result.factor;
    finished.lse[row] = result.lse;
  }
  return finished;
}

/// Where a warp's 16 rows go when its item is a part of a split row. Only the first `rows` exist.
template <class Config>
struct PartialRows {
  const Partials& partials;
  u32 ticket;
  i32 row_in_tile;
  i32 rows;

  /// `unit` is unit_of_scores().
  MASKL_INLINE void store_weights(const OnlineSoftmax& softmax, float unit) const {
    const PartialWeight upper{softmax.reference[0] * unit, sum_over_row(softmax.sums[0])};
    const PartialWeight lower{softmax.reference[1] * unit, sum_over_row(softmax.sums[1])};
    const i32 which = lane_index() % 4;
    if (which < 2) partials.weights[first() + row_in_warp(which)] = which == 0 ? upper : lower;
  }

  template <i32 count>
  MASKL_INLINE void store_values(const float (&sums)[count]) const {
    const Strided tensor{partials.values, 0, 0, Config::value_dim};
    store_directly<float>(
        sums, {1, 1}, {tensor, {first_value_column<Config>(), first(), 0, 0}, rows, 0, used_value_columns<Config>()});
  }

 private:
  MASKL_INLINE i32 first() const { return static_cast<i32>(ticket) * Config::tile_rows + row_in_tile; }
};

}  // namespace maskl::device
