#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/blocks.hpp"

namespace maskl::cpu {

/// A plan's memory: the mask's tables, then a Block in two bits for each tile of tile_rows x tile_columns.
class TilePlan {
 public:
  /// It keeps references to both.
  TilePlan(const passes::Optimised& program, const runtime::Problem& problem);

  std::size_t bytes() const { return bytes_; }
  /// Says where the plan is. Only fill() writes to it.
  void place(const void* memory, const Code& code);
  void fill(const Code& code, int threads) const;

  const Tables& tables() const { return tables_; }

  /// Calls visit(column, block) for each tile of a row that is not empty, in order, up to column `end`.
  template <class Visit>
  void for_each_tile(TileRow row, std::int64_t h, std::int64_t end, Visit visit) const {
    const Word* words = words_of(row, h);
    for (std::int64_t first = 0; first < end; first += tiles_per_word) {
      Word word = words[first / tiles_per_word];
      for (std::int64_t column = first; word != 0 && column < end; word >>= 2, ++column) {
        if ((word & 3) != 0) visit(column, static_cast<Block>(word & 3));
      }
    }
  }

  Block tile(TileRow row, std::int64_t h, std::int64_t column) const {
    return static_cast<Block>(words_of(row, h)[column / tiles_per_word] >> 2 * (column % tiles_per_word) & 3);
  }

 private:
  using Word = std::uint64_t;
  static constexpr std::int64_t tiles_per_word = 32;

  Word* words_of(TileRow row, std::int64_t h) const {
    return words_ + (layout_.first_row(row.b, h) + row.row) * words_per_row_;
  }

  const passes::Optimised& program_;
  const abi::Batch& batch_;
  Tables tables_;
  RowLayout layout_;
  std::int64_t words_per_row_;
  std::size_t bytes_;
  Word* words_ = nullptr;
};

}  // namespace maskl::cpu
