// Where a row of tiles finds the summaries that its bounds need.
#pragma once

#include "plan/tiling.cuh"

namespace maskl::device {

template <class Mask>
class RowSummaries {
  using QuerySummary = typename Mask::QuerySummary;
  using KeySummary = typename Mask::KeySummary;

 public:
  MASKL_INLINE RowSummaries(const Plan& plan, const Context& c, const TileRow& row)
      : plan_(plan),
        first_key_span_(first_span(plan.grid.batch.kv, plan.grid.key_spans, c)),
        of_queries_(at<QuerySummary>(plan.query_summaries,
                                     first_span(plan.grid.batch.q, plan.grid.query_spans, c) * span_tiles +
                                         row.first_query / plan.grid.rows.size)) {}

  MASKL_INLINE const QuerySummary& of_queries() const { return of_queries_; }
  MASKL_INLINE KeySummary of_span(i32 span) const {
    return at<KeySummary>(plan_.span_summaries, first_key_span_ + span);
  }
  MASKL_INLINE KeySummary of_tile(i32 tile) const {
    return at<KeySummary>(plan_.key_summaries, first_key_span_ * span_tiles + tile);
  }

 private:
  static MASKL_INLINE i64 first_span(const Axis& axis, const Tiling& spans, const Context& c) {
    return c.h * spans.slots + first_slot(axis, spans, c.b);
  }

  template <class Summary>
  static MASKL_INLINE Summary at(const void* summaries, i64 index) {
    if constexpr (Summary::is_empty) return {};
    return static_cast<const Summary*>(summaries)[index];
  }

  const Plan& plan_;
  const i64 first_key_span_;
  const QuerySummary of_queries_;
};

}  // namespace maskl::device
