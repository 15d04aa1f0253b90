#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "backends/cpu/blocks.hpp"

namespace maskl::cpu {

/// A plan's memory: the mask's tables, then a few runs of tiles for each row of tiles, so it grows with the queries
/// alone. In a row with more runs than that, the narrowest gaps are closed, and a partial tile may keep nothing.
class TilePlan {
 public:
  /// It keeps references to both.
  TilePlan(const passes::Optimised& program, const runtime::Problem& problem);

  std::size_t bytes() const { return bytes_; }
  /// Says where the plan is. Only fill() writes to it.
  void place(const void* memory, const Code& code);
  void fill(const Code& code, int threads) const;

  const Tables& tables() const { return tables_; }
  MaskFunction* mask() const { return mask_; }
  const runtime::Planes& planes() const { return planes_; }

  /// Calls visit(column, block) for each tile of a row that is not empty, in order, from `first` up to `end`.
  template <class Visit>
  void for_each_tile(TileRow row, std::int64_t h, std::int64_t first, std::int64_t end, Visit visit) const {
    for (const StoredRun& run : runs_of(row, h)) {
      if (run.count == 0) return;
      const std::int64_t run_end = std::min(std::int64_t{run.first} + run.count, end);
      for (std::int64_t column = std::max<std::int64_t>(run.first, first); column < run_end; ++column) {
        visit(column, run.is_full != 0 ? Block::full : Block::partial);
      }
    }
  }

  /// For each column of a sequence and head, the runs of rows whose tiles are not empty.
  std::vector<std::vector<Run>> transposed(std::int64_t b, std::int64_t h) const;

 private:
  /// A count of 0 ends the row.
  struct StoredRun {
    std::uint32_t first;
    std::uint32_t count : 31;
    std::uint32_t is_full : 1;
  };

  std::span<StoredRun> runs_of(TileRow row, std::int64_t h) const {
    return {runs_ + (layout_.first_row(row.b, h) + row.row) * runs_per_row_, static_cast<std::size_t>(runs_per_row_)};
  }

  const passes::Optimised& program_;
  const abi::Batch& batch_;
  Tables tables_;
  runtime::Planes planes_;
  RowLayout layout_;
  std::int64_t runs_per_row_;
  std::size_t bytes_;
  StoredRun* runs_ = nullptr;
  MaskFunction* mask_ = nullptr;
};

}  // namespace maskl::cpu
