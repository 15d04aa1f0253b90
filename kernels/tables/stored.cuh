// A square of a table that has an axis for the query and one for the key. Each element of its gradient has one writer.
#pragma once

#include "tables/rounding.cuh"
#include "tables/square.cuh"
#include "tables/steps.cuh"

namespace maskl::device {

template <class Config, class Score>
class StoredSquare {
  using Lookup = typename Score::Lookup;
  using Entry = typename Lookup::Entry;

 public:
  /// Its corner counts from the table's.
  MASKL_INLINE StoredSquare(const BackwardArguments& /*args*/, const TableArguments& tables,
                            const typename Score::Data& data, const TableRun& run, i32 row, i32 column)
      : tables_(tables), table_(Lookup::table(data)), run_(run), row_(row), column_(column) {}

  MASKL_INLINE void load(EightEntries<Entry> (&entries)[thread_queries], SharedSquare& shared) const {
    const Place<const Entry> from = place_in(table_.data + run_.in_table, layout_of(table_));
    if (from.has_whole_chunks()) {
#pragma unroll
      for (i32 which = 0; which < thread_queries; ++which) entries[which].load(from.mine(which), from.has_mine(which));
      return;
    }
#pragma unroll 8
    for (i32 i = 0; i < square_tokens; ++i) {
      const auto [row, column] = from.in_turn(i, lane_.index);
      shared[row][column] = from.has(row, column) ? read(from.at(row, column)) : 0;
    }
    take_entries(shared, entries);
  }

  /// Called for one square in each line of L2.
  MASKL_INLINE void prefetch() const {
    const Place<const Entry> from = place_in(table_.data + run_.in_table, layout_of(table_));
    if (from.column_stride == 1 && from.has(lane_.index, 0)) prefetch_line(from.at(lane_.index, 0));
  }

  MASKL_INLINE void finish(const SquareAccumulators& sums, SharedSquare& shared) const {
    if (HalfFloat<Entry> && tables_.is_narrow) {
      store(sums, shared, static_cast<Entry*>(tables_.gradient));
    } else {
      store(sums, shared, static_cast<float*>(tables_.gradient) + run_.part * tables_.part_elements);
    }
  }

 private:
  template <class Element>
  struct Place {
    Element* corner;
    i64 row_stride, column_stride;
    i32 rows, columns;  ///< That the table has from there on.

    struct Pair {
      i32 row, column;
    };

    MASKL_INLINE bool has(i32 row, i32 column) const { return row < rows && column < columns; }
    MASKL_INLINE Element* at(i32 row, i32 column) const { return corner + row * row_stride + column * column_stride; }
    MASKL_INLINE bool has_mine(i32 which) const { return has(query_in_square(which), first_key_in_square()); }
    MASKL_INLINE Element* mine(i32 which) const {
      return corner + query_in_square(which) * row_stride + first_key_in_square();
    }
    MASKL_INLINE bool has_whole_chunks() const {
      const u64 address_bits = reinterpret_cast<u64>(corner) | row_stride * sizeof(Element);
      return column_stride == 1 && address_bits % sizeof(uint4) == 0 &&
             (columns >= square_tokens || columns % thread_keys == 0);
    }
    /// Lanes lie along the axis whose entries are closer.
    MASKL_INLINE Pair in_turn(i32 i, i32 lane) const {
      return row_stride < column_stride ? Pair{lane, i} : Pair{i, lane};
    }
  };

  template <class Element>
  MASKL_INLINE Place<Element> place_in(Element* plane, const TableLayout<Lookup::rank>& layout) const {
    const ParamAxis &rows = layout.axes[Config::query_axis], &columns = layout.axes[Config::key_axis];
    return {plane + row_ * rows.stride + column_ * columns.stride, rows.stride, columns.stride,
            static_cast<i32>(rows.size) - row_, static_cast<i32>(columns.size) - column_};
  }

  template <class Element>
  MASKL_INLINE void store(const SquareAccumulators& sums, SharedSquare& shared, Element* gradient) const {
    const Place<Element> to = place_in(gradient + run_.in_gradient, layout_of(table_).row_major());
    if (to.has_whole_chunks()) {
#pragma unroll
      for (i32 which = 0; which < thread_queries; ++which) {
        if (to.has_mine(which)) sums_of_query<Element>(sums, which).store(to.mine(which));
      }
      return;
    }
    share_sums(sums, shared);
#pragma unroll 4
    for (i32 i = 0; i < square_tokens; ++i) {
      const auto [row, column] = to.in_turn(i, lane_.index);
      if (!to.has(row, column)) continue;
      if constexpr (HalfFloat<Element>) {
        store_narrow<Element>(to.at(row, column), 0, shared[row][column]);
      } else {
        *to.at(row, column) = shared[row][column];
      }
    }
    __syncwarp();
  }

  const TableArguments& tables_;
  const TensorParam<Entry, Lookup::rank>& table_;
  const TableRun& run_;
  const i32 row_, column_;
  const Lane lane_;
};

}  // namespace maskl::device
