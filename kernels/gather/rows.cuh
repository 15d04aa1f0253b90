// What the gathering kernels do for a warp's 16 rows, besides the products and the softmax. Unlike a tiled kernel's,
// each row has its own head and query, and each column its own position.
#pragma once

#include "attention/forward_rows.cuh"
#include "attention/partials.cuh"
#include "gather/finder.cuh"

namespace maskl::device {

/// A thread's two rows in a segment, for GatheredRows. Spare rows repeat the last one.
template <class Lists>
struct SegmentRows {
  const ListPlan& plan;
  const Segment& segment;
  const KeyList& list;
  i32 existing;  ///< Of the warp's rows, or more.
  ListRow rows[2];
  i32 groups[2];

  MASKL_INLINE SegmentRows(const ListPlan& of_plan, const Segment& of_segment, i32 warp)
      : plan(of_plan),
        segment(of_segment),
        list(segment.list),
        existing(segment.end_row - segment.first_row - warp * warp_rows) {
#pragma unroll
    for (i32 which = 0; which < 2; ++which) {
      const i32 row = min(number_of(which), segment.end_row - 1);
      rows[which] = ListRow::at(plan, list, row);
      groups[which] = group_of_row<Lists>(plan, segment, row);
    }
  }

  MASKL_INLINE i32 number_of(i32 which) const { return segment.end_row - existing + row_in_warp(which); }
  MASKL_INLINE bool is_partial() const { return segment.partial >= 0; }
  MASKL_INLINE i64 partial(i32 which) const {
    return i64{segment.partial} * plan.heads * plan.queries.size + number_of(which);
  }

  /// This thread's pairs in so many chunks.
  template <i32 chunks, class Notes>
  MASKL_INLINE PairBits kept_pairs(const Notes& notes, i32 first_chunk) const {
    PairBits bits{};
#pragma unroll
    for (i32 which = 0; which < 2; ++which) {
#pragma unroll
      for (i32 chunk = 0; chunk < chunks; ++chunk) {
        const u32 word = notes.keepers[groups[which] >> 1][first_chunk + chunk];
        const u32 mine = word >> ((groups[which] & 1) * chunk_keys + column_of_bit(0));
        bits.rows[which] |= ((mine & 3) | (mine >> 6 & 12)) << 4 * chunk;
      }
    }
    return bits;
  }
};

template <class Lists>
constexpr bool may_drop_pairs = !Lists::keeps_listed_keys || Lists::has_others;

struct RowWeights {
  PartialWeight of[2];
};

/// `Where` says which rows they are, which pairs they keep, and where their results go.
template <class Config, class Score, class Where>
class GatheredRows {
  using Element = typename Config::Element;
  static constexpr i32 chunk_scores = chunk_keys / 2;

 public:
  MASKL_INLINE GatheredRows(const GatherArguments& args, const typename Score::Data& score, const Where& where)
      : args_(args),
        score_(score),
        where_(where),
        scale_(product_scale(args, where.list.b, kv_head_of(args.plan.batch, where.list))) {
#pragma unroll
    for (i32 which = 0; which < 2; ++which) {
      heads_[which] = Score::head(score, context_for(which));
      queries_[which] = Score::query(score, context_for(which), heads_[which], position_of(which));
    }
  }

  MASKL_INLINE bool any_exists() const { return where_.existing > 0; }
  MASKL_INLINE bool exists(i32 which) const { return row_in_warp(which) < where_.existing; }
  MASKL_INLINE Corner corner(i32 which) const { return where_.rows[which].corner(args_.plan, where_.list); }
  MASKL_INLINE float to_log2() const { return unit_of_scores<Score>(scale_) * log2_e; }

  template <i32 chunks, class Notes>
  MASKL_INLINE PairBits kept_pairs(const Notes& notes, i32 first_chunk) const {
    return where_.template kept_pairs<chunks>(notes, first_chunk);
  }

  /// Turns products into scores, in the unit of unit_of_scores().
  template <class Notes, i32 count>
  MASKL_INLINE void apply_score(const Notes& notes, i32 first_chunk, float (&scores)[count]) const {
    if constexpr (Score::is_identity) {
      if (!(scale_ > 0)) scale_rows(scores, {scale_, scale_});
    } else if constexpr (Score::is_long) {
#pragma unroll 1
      for (i32 chunk = 0; chunk < count / chunk_scores; ++chunk) {
        score_chunk(notes, first_chunk + chunk, scores);
        rotate<chunk_scores>(scores);
      }
    } else {
#pragma unroll
      for (i32 chunk = 0; chunk < count / chunk_scores; ++chunk) {
        score_chunk(notes, first_chunk + chunk, scores + chunk * chunk_scores);
      }
    }
  }

  /// Scaling the weights that are left is part of store().
  template <class Notes, i32 count>
  MASKL_INLINE void apply_dropout(const Notes& notes, i32 first_chunk, float (&weights)[count]) const {
    if constexpr (Config::dropout) {
#pragma unroll
      for (i32 which = 0; which < 2; ++which) {
        const DropoutPattern<true> pattern(args_.dropout, context_for(which));
        const u32 query_word = pattern.query(position_of(which));
#pragma unroll
        for (i32 bit = 0; bit < count / 2; ++bit) {
          const u32 key_word = pattern.key(notes.positions[first_chunk * chunk_keys + column_of_bit(bit)]);
          if (!pattern.keeps(query_word, key_word)) weights[accumulator_of(which, bit)] = 0;
        }
      }
    }
  }

  MASKL_INLINE RowWeights weights_of(const OnlineSoftmax& softmax) const {
    const float unit = unit_of_scores<Score>(scale_);
    return {{{softmax.reference[0] * unit, sum_over_row(softmax.sums[0])},
             {softmax.reference[1] * unit, sum_over_row(softmax.sums[1])}}};
  }

  /// The epilogue, for `columns` columns from `first_column` on. With `in_fours`, a thread's accumulators are in the
  /// order that products with e4m3 leave.
  template <bool in_fours, bool has_masked_values, i32 count>
  MASKL_INLINE void store(const RowWeights& weights, const float (&values)[count], i32 first_column,
                          i32 columns) const {
    if constexpr (has_masked_values) report_non_finite(args_.results, values);
#pragma unroll
    for (i32 which = 0; which < 2; ++which) {
      const PartialWeight weight = weights.of[which];
      const bool writes_weight = exists(which) && first_column == 0 && lane_index() % QuadLayout::row_lanes == 0;
      const i32 stored_columns = exists(which) ? columns : 0;
      if (where_.is_partial()) {
        const i64 index = where_.partial(which);
        if (writes_weight) args_.partials.weights[index] = weight;
        store_row<in_fours>(args_.partials.values + index * Config::value_dim + first_column, stored_columns, values,
                            which, 1);
      } else {
        const HeadEpilogue head(args_, where_.list.b, where_.rows[which].head,
                                kv_head_of(args_.plan.batch, where_.list));
        const RowResult result = finish_row(weight.top, weight.total, head.sink);
        const Results& results = args_.results;
        if (writes_weight && results.lse.data != nullptr) *row_of<float>(results.lse, corner(which), 0) = result.lse;
        store_row<in_fours>(row_of<Element>(results.out, corner(which), 0) + first_column, stored_columns, values,
                            which, result.factor * head.v_scale);
      }
    }
    __syncwarp();
  }

 private:
  MASKL_INLINE i32 position_of(i32 which) const { return where_.list.sequence.q.offset + where_.rows[which].query; }
  MASKL_INLINE Context context_for(i32 which) const {
    return context_of(args_.plan.batch, where_.list.b, where_.rows[which].head, where_.list.sequence);
  }

  template <class Notes>
  MASKL_INLINE void score_chunk(const Notes& notes, i32 chunk, float* scores) const {
#pragma unroll
    for (i32 i = 0; i < chunk_scores; ++i) {
      const i32 which = row_of_accumulator(i);
      const Context c = context_for(which);
      const i32 kv = notes.positions[chunk * chunk_keys + column_of_bit(bit_of_accumulator(i))];
      scores[i] = Score::pair(score_, c, heads_[which], queries_[which], Score::key(score_, c, heads_[which], kv),
                              kv - position_of(which), scores[i] * scale_);
    }
  }

  /// Narrow values first trade places between neighbouring lanes, so that each store fills whole 32-byte sectors.
  template <bool in_fours, class Stored, i32 count>
  static MASKL_INLINE void store_row(Stored* row, i32 columns, const float (&values)[count], i32 which, float factor) {
#pragma unroll
    for (i32 bit = 0; bit < count / 2; bit += 4) {
      const auto scaled = [&](i32 i) { return values[accumulator_of(which, bit + i)] * factor; };
      const float2 near{scaled(0), scaled(in_fours ? 2 : 1)}, far{scaled(in_fours ? 1 : 2), scaled(3)};
      if constexpr (HalfFloat<Stored> && !in_fours) {
        const bool is_odd = lane_index() % 2 != 0;
        const u32 low = pack<Stored>(near.x, near.y), high = pack<Stored>(far.x, far.y);
        const u32 traded = __shfl_xor_sync(all_lanes, is_odd ? low : high, 1);
        const i32 column = column_of_bit(bit) + (is_odd ? 6 : 0);
        if (column < columns)
          *reinterpret_cast<uint2*>(row + column) = is_odd ? uint2{traded, high} : uint2{low, traded};
      } else {
        const i32 column = column_of_bit(bit) + (in_fours ? column_of_bit(0) : 0);
        const i32 far_column = column + (in_fours ? 2 : 8);
        if (column < columns) store_two(row + column, near);
        if (far_column < columns) store_two(row + far_column, far);
      }
    }
  }

  const GatherArguments& args_;
  const typename Score::Data& score_;
  const Where& where_;
  const float scale_;
  typename Score::Head heads_[2];
  typename Score::Query queries_[2];
};

}  // namespace maskl::device
