// A mask with its queries and keys swapped. Planning it gives the backward pass its rows of key tiles.
#pragma once

#include "ptx/common.cuh"

namespace maskl::device {

MASKL_INLINE Context transposed(const Context& c) {
  return {c.b, c.h, {c.sequence.kv, c.sequence.q}, c.heads, c.kv_heads};
}

template <class Mask>
struct Transposed {
  using Data = typename Mask::Data;
  using Head = typename Mask::Head;
  using Query = typename Mask::Key;
  using Key = typename Mask::Query;
  static constexpr bool is_large = Mask::is_large;
  static constexpr bool keeps_all = Mask::keeps_all;

  static MASKL_INLINE Head head(const Data& d, const Context& c) { return Mask::head(d, transposed(c)); }
  static MASKL_INLINE Query query(const Data& d, const Context& c, const Head& head, i32 kv) {
    return Mask::key(d, transposed(c), head, kv);
  }
  static MASKL_INLINE Key key(const Data& d, const Context& c, const Head& head, i32 q) {
    return Mask::query(d, transposed(c), head, q);
  }
  static MASKL_INLINE bool pair(const Data& d, const Context& c, const Head& head, const Query& row,
                                const Key& column) {
    return Mask::pair(d, transposed(c), head, column, row);
  }
};

/// The same, with what only the planner uses.
template <class Mask>
struct TransposedForPlanning : Transposed<Mask> {
  using Data = typename Mask::Data;
  static constexpr bool searches_lists = Mask::searches_lists;
  static constexpr bool reads_boxes = Mask::reads_boxes;

  template <class Original>
  struct Summary : Original {
    static MASKL_INLINE Summary visit(const Data& d, const Context& c, i32 position) {
      return {Original::visit(d, transposed(c), position)};
    }
  };
  using QuerySummary = Summary<typename Mask::KeySummary>;
  using KeySummary = Summary<typename Mask::QuerySummary>;

  static MASKL_INLINE void fill_count_table(const Data& d, const Context& c, i32 table) {
    Mask::fill_count_table(d, transposed(c), table);
  }
  static MASKL_INLINE Proof bounds(const Data& d, const Context& c, Interval rows, const QuerySummary& of_rows,
                                   Interval columns, const KeySummary& of_columns) {
    return Mask::bounds(d, transposed(c), columns, of_columns, rows, of_rows);
  }
};

}  // namespace maskl::device
