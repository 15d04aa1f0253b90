// What of a score a warp's lanes work out for one another, in a strip of 16 rows: what depends on a column alone, on a
// diagonal alone, and the entries of a table whose indices are a row's term plus a column's. Rows are queries in the
// forward pass and keys in the backward pass, and count from the start of the sequence.
#pragma once

#include "attention/softmax.cuh"
#include "language/lookup.cuh"

namespace maskl::device {

/// The accumulators in [begin, end) of a strip.
template <bool keys_are_rows>
struct Strip {
  static constexpr bool rows_are_keys = keys_are_rows;
  Context c;
  i32 first_row;
  i32 first_column;
  i32 begin;
  i32 end;

  MASKL_INLINE const Extent& rows() const { return rows_are_keys ? c.sequence.kv : c.sequence.q; }
  MASKL_INLINE const Extent& columns() const { return rows_are_keys ? c.sequence.q : c.sequence.kv; }
};

/// Each lane holds the values of one column in 32.
template <class Value, i32 count>
class ByColumn {
 public:
  /// make(column) counts from the strip's first.
  template <class Make>
  MASKL_INLINE void fill(i32 begin, i32 end, Make make) {
#pragma unroll
    for (i32 i = 0; i < held; ++i) {
      if (i == 0 || 2 * begin + warp_size * i < 2 * end) held_[i] = make(2 * begin + warp_size * i + lane_index());
    }
  }

  /// For this thread's columns in turn, counted from `begin`.
  MASKL_INLINE Value next(i32 bit) {
    constexpr i32 bits = warp_size / QuadLayout::row_lanes;
    if (bit > 0 && bit % bits == 0) {
#pragma unroll
      for (i32 i = 1; i < held; ++i) held_[i - 1] = held_[i];
    }
    return from_lane(held_[0], column_of_bit(bit % bits));
  }

 private:
  static constexpr i32 held = round_up(2 * count, warp_size) / warp_size;

  Value held_[held]{};
};

/// A strip has only 15 more diagonals than columns. Each lane computes one in 32, and takes its own from the others.
template <class Score>
class Diagonals {
 public:
  using Diagonal = typename Score::Diagonal;

  /// For the first group of eight columns, then for it and each that follows with one more than its number. A thread's
  /// second row has the diagonals that its first had a group ago.
  template <bool rows_are_keys>
  MASKL_INLINE void find(const typename Score::Data& data, const typename Score::Head& head,
                         const Strip<rows_are_keys>& strip, i32 group, bool is_first) {
    if constexpr (Score::has_diagonals) {
      // The threads' diagonals in three groups span 31.
      if (is_first || group % 3 == 0) {
        const i32 row = strip.rows().offset + strip.first_row;
        const i32 column = strip.columns().offset + strip.first_column + group / 3 * 24 - 15 + lane_index();
        mine_ = Score::diagonal(data, strip.c, head, rows_are_keys ? column : row, rows_are_keys ? row : column);
      }
      const i32 lane = column_of_bit(0) - row_in_warp(0) + 7 + group % 3 * 8;
      by_row_[1][0] = by_row_[0][0], by_row_[1][1] = by_row_[0][1];
      by_row_[0][0] = from_lane(mine_, lane);
      by_row_[0][1] = from_lane(mine_, lane + 1);
    }
  }
  MASKL_INLINE Diagonal at(i32 row, i32 which) const { return by_row_[row][which]; }

 private:
  Diagonal mine_{};
  Diagonal by_row_[2][2]{};
};

template <class Score, i32 count, bool exists = Score::has_lookup>
class StripLookups {
  using Lookup = typename Score::Lookup;

 public:
  template <bool rows_are_keys>
  MASKL_INLINE StripLookups(const typename Score::Data& data, const typename Score::Head& head,
                            const Strip<rows_are_keys>& strip) {
    // Tiles overhang their sequences, and indices there would be out of range.
    const auto indices = [&](i32 row, i32 column) {
      row = strip.rows().offset + min(strip.first_row + row, strip.rows().len - 1);
      column = strip.columns().offset + min(strip.first_column + column, strip.columns().len - 1);
      return indices_at<Score>(data, strip.c, head, rows_are_keys ? column : row, rows_are_keys ? row : column);
    };
    const auto& table = Lookup::table(data);
    Separation<Lookup::rank, Lookup::varying_axes> separation(layout_of(table), indices(0, 0));
    const i32 of_row = separation.offset_of_row(indices(lane_index() % warp_rows, 0));
    columns_.fill(strip.begin, strip.end, [&](i32 column) { return separation.offset_of_column(indices(0, column)); });
    hold_ = separation.holds();
#pragma unroll
    for (i32 row = 0; row < 2; ++row)
      rows_[row] = opaque(table.data + separation.offset_of_corner() + from_lane(of_row, row_in_warp(row)));
  }

  MASKL_INLINE bool hold() const { return hold_; }
  MASKL_INLINE void next(i32 bit, float (&by_row)[2]) {
    const i32 offset = columns_.next(bit);
    by_row[0] = read(rows_[0] + offset);
    by_row[1] = read(rows_[1] + offset);
  }

 private:
  const typename Lookup::Entry* rows_[2];
  ByColumn<i32, count> columns_;
  bool hold_;
};

template <class Score, i32 count>
class StripLookups<Score, count, false> {
 public:
  template <class Where>
  MASKL_INLINE StripLookups(const typename Score::Data&, const typename Score::Head&, const Where&) {}
  MASKL_INLINE bool hold() const { return true; }
  MASKL_INLINE void next(i32, float (&by_row)[2]) { by_row[0] = by_row[1] = 0; }
};

/// The stage of a score that belongs to columns.
template <class Score, bool rows_are_keys>
struct ColumnStage {
  using Value = typename Score::Key;
  static MASKL_INLINE Value at(const typename Score::Data& data, const Context& c, const typename Score::Head& head,
                               i32 kv) {
    return Score::key(data, c, head, kv);
  }
};

template <class Score>
struct ColumnStage<Score, true> {
  using Value = typename Score::Query;
  static MASKL_INLINE Value at(const typename Score::Data& data, const Context& c, const typename Score::Head& head,
                               i32 q) {
    return Score::query(data, c, head, q);
  }
};

/// All three, for each of a thread's columns in turn.
template <class Score, i32 count, bool rows_are_keys>
class StripValues {
  using Stage = ColumnStage<Score, rows_are_keys>;

 public:
  struct Column {
    typename Stage::Value stage;
    typename Score::Diagonal diagonals[2];  ///< By row.
    float looked_up[2];
  };

  MASKL_INLINE StripValues(const typename Score::Data& data, const typename Score::Head& head,
                           const Strip<rows_are_keys>& strip)
      : data_(data), head_(head), strip_(strip), lookups_(data, head, strip) {
    diagonals_.find(data, head, strip, strip.begin / 4, true);
    if constexpr (Score::shares_columns)
      shared_.fill(strip.begin, strip.end, [&](i32 column) { return stage_at(column); });
  }

  /// If not, next() must not be called, and each pair is left to itself.
  MASKL_INLINE bool are_complete() const { return lookups_.hold(); }

  /// Of bit 2 * group + which. The compiler must know `which`.
  MASKL_INLINE Column next(i32 group, i32 which) {
    const i32 bit = 2 * group + which;
    if (which == 0) diagonals_.find(data_, head_, strip_, group + 1, false);
    Column column{Score::shares_columns ? shared_.next(bit - strip_.begin / 2) : stage_at(column_of_bit(bit)),
                  {diagonals_.at(0, which), diagonals_.at(1, which)}};
    lookups_.next(bit - strip_.begin / 2, column.looked_up);
    return column;
  }

 private:
  MASKL_INLINE typename Stage::Value stage_at(i32 column) const {
    return Stage::at(data_, strip_.c, head_, strip_.columns().offset + strip_.first_column + column);
  }

  const typename Score::Data& data_;
  const typename Score::Head head_;
  const Strip<rows_are_keys> strip_;
  Diagonals<Score> diagonals_;
  StripLookups<Score, count> lookups_;
  ByColumn<typename Stage::Value, count> shared_;
};

}  // namespace maskl::device
