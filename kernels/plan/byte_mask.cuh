// A mask that tests tables with a byte for each pair. The tests are made for a band of rows at once, and the rest of
// the mask is applied to their bits. Rows, columns and contexts are the plan's.
#pragma once

#include "language/reads.cuh"
#include "plan/byte_bands.cuh"
#include "plan/pair_bits.cuh"
#include "plan/transposed.cuh"

namespace maskl::device {

template <i32 rank>
struct Indices {
  i64 by_axis[rank];
};

template <bool is_transposed, class Test, class Data>
class ByteTable {
 public:
  MASKL_INLINE explicit ByteTable(const Data& data) : data_(data) {}

  /// Whether its strides suit wide loads in tiles of this grid.
  MASKL_INLINE bool suits(const Grid& grid) const {
    const ParamAxis outer = is_by_rows() ? axis(row_axis) : axis(column_axis);
    i64 offsets = reinterpret_cast<i64>(Test::table(data_).data) | (is_by_rows() ? grid.tile_columns : grid.rows.size);
#pragma unroll
    for (const ParamAxis& one : Test::table(data_).axes) offsets |= one.size > 1 && one.stride != 1 ? one.stride : 0;
    return (is_by_rows() || axis(row_axis).stride == 1) && outer.stride == static_cast<i32>(outer.stride) &&
           is_aligned(offsets | (outer.size > 1 ? outer.stride : 0));
  }

  /// The first byte of these pairs, or null unless wide loads of them all are aligned and inside the table.
  MASKL_INLINE const unsigned char* find(const Context& c, Interval rows, Interval columns) const {
    const auto indices = is_transposed ? Test::indices(data_, transposed(c), columns.first, rows.first)
                                       : Test::indices(data_, c, rows.first, columns.first);
    const i32 height = rows.last - rows.first + 1, width = columns.last - columns.first + 1;
    const auto* first = reinterpret_cast<const unsigned char*>(Test::table(data_).data);
    bool is_inside = true;
#pragma unroll
    for (i32 i = 0; i < static_cast<i32>(sizeof(indices) / sizeof(i64)); ++i) {
      i32 count = 1;
      if (i == row_axis) count = is_by_rows() ? height : round_up(height, bytes_down_columns);
      if (i == column_axis) count = is_by_rows() ? round_up(width, bytes_along_rows) : width;
      const i64 position = position_of(indices.by_axis[i], static_cast<u32>(axis(i).size));
      is_inside &= position + count <= axis(i).size;
      first += position * axis(i).stride;
    }
    return is_inside && is_aligned(reinterpret_cast<i64>(first)) ? first : nullptr;
  }

  /// From `column` columns into what find() gave.
  MASKL_INLINE BandBits read(const Context& c, const unsigned char* first, i32 column, i32 rows, i32 columns) const {
    const auto test = [&](u32 bytes) {
      if constexpr (Test::asks_for_nonzero) {
        return nonzero_bytes(bytes);
      } else {
        u32 passed = 0;
#pragma unroll
        for (i32 shift = 0; shift < 32; shift += 8) {
          if (Test::passes(data_, is_transposed ? transposed(c) : c, bytes >> shift)) passed |= 0x80U << shift;
        }
        return passed;
      }
    };
    first += column * axis(column_axis).stride;
    if (is_by_rows()) return read_along_rows(first, static_cast<i32>(axis(row_axis).stride), rows, columns, test);
    return read_down_columns(first, static_cast<i32>(axis(column_axis).stride), rows, columns, test);
  }

 private:
  static constexpr i32 row_axis = is_transposed ? Test::key_axis : Test::query_axis;
  static constexpr i32 column_axis = is_transposed ? Test::query_axis : Test::key_axis;

  MASKL_INLINE const ParamAxis& axis(i32 i) const { return Test::table(data_).axes[i]; }
  MASKL_INLINE bool is_by_rows() const { return axis(column_axis).stride == 1; }
  MASKL_INLINE bool is_aligned(i64 offset) const {
    return (offset & ((is_by_rows() ? bytes_along_rows : bytes_down_columns) - 1)) == 0;
  }

  const Data& data_;
};

template <bool is_transposed, class Rest, class... Tests>
class ByteMask {
  using Data = typename Rest::Data;
  template <class Test>
  using Table = ByteTable<is_transposed, Test, Data>;

 public:
  static constexpr i32 tests = sizeof...(Tests);

  static MASKL_INLINE bool suits(const Data& data, const Grid& grid) { return (Table<Tests>(data).suits(grid) && ...); }

  /// For one band of a tile.
  MASKL_INLINE ByteMask(const Data& data, const Context& c, Interval rows, Interval columns)
      : data_(data), c_(c), rows_(rows), columns_(columns), firsts_{Table<Tests>(data).find(c, rows, columns)...} {}

  MASKL_INLINE bool can_be_read() const {
    bool found = true;
#pragma unroll
    for (const unsigned char* first : firsts_) found &= first != nullptr;
    return found;
  }

  /// Calls visit(strip, bits, inside) for each strip that has a row, with the 128 columns from `column` on. `inside`
  /// has the bits of the pairs that exist, and `bits` has no others.
  template <class Visit>
  MASKL_INLINE void for_each_strip(i32 column, Visit visit) const {
    const i32 rows = rows_.last - rows_.first + 1;
    const i32 columns = min(columns_.last - columns_.first + 1 - column, tile_keys);
    BandBits bands[tests];
    i32 next = 0;
    ((bands[next] = Table<Tests>(data_).read(c_, firsts_[next], column, rows, columns), ++next), ...);
#pragma unroll(Rest::uses_positions ? 1 : band_strips)
    for (i32 strip = 0; strip < band_strips; ++strip) {
      if (strip * warp_rows >= rows) break;
      PairBits inside{bits_below(columns), bits_below(columns)};
      inside.keep_rows(rows - strip * warp_rows);
      visit(strip, apply_rest(bands, rows_.first + strip * warp_rows, columns_.first + column) & inside, inside);
      // Registers cannot be indexed, so the next strip's words move to the front.
#pragma unroll
      for (BandBits& band : bands) {
#pragma unroll
        for (i32 word = 2; word < band_words; ++word) band.words[word - 2] = band.words[word];
      }
    }
  }

 private:
  MASKL_INLINE bool keeps(i32 row, i32 column, const bool* passed) const {
    return is_transposed ? Rest::pair(data_, transposed(c_), column, row, passed)
                         : Rest::pair(data_, c_, row, column, passed);
  }

  MASKL_INLINE PairBits apply_rest(const BandBits (&bands)[tests], i32 first_row, i32 first_column) const {
    PairBits bits{};
    bool passed[tests];
    if constexpr (Rest::uses_positions) {
#pragma unroll 8
      for (i32 bit = 0; bit < warp_size; ++bit) {
        const i32 column = min(first_column + column_of_bit(bit), columns_.last);
#pragma unroll
        for (i32 row = 0; row < 2; ++row) {
#pragma unroll
          for (i32 i = 0; i < tests; ++i) passed[i] = (bands[i].words[row] & 1U << bit) != 0;
          if (keeps(min(first_row + row_in_warp(row), rows_.last), column, passed)) bits.rows[row] |= 1U << bit;
        }
      }
    } else {
      // The mask is then a truth table, each of whose lines holds for whole words.
#pragma unroll
      for (i32 line = 0; line < 1 << tests; ++line) {
        PairBits alike{all_lanes, all_lanes};
#pragma unroll
        for (i32 i = 0; i < tests; ++i) {
          passed[i] = (line >> i & 1) != 0;
          const u32 flip = passed[i] ? 0 : all_lanes;
          alike = alike & PairBits{bands[i].words[0] ^ flip, bands[i].words[1] ^ flip};
        }
        if (keeps(first_row, first_column, passed)) bits = {bits.rows[0] | alike.rows[0], bits.rows[1] | alike.rows[1]};
      }
    }
    return bits;
  }

  const Data& data_;
  const Context& c_;
  const Interval rows_, columns_;
  const unsigned char* const firsts_[tests];
};

}  // namespace maskl::device
