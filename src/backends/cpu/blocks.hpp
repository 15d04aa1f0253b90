// The block-mask generator: bounds decide runs of tiles, coarse to fine, and the mask itself settles the rest.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "backends/cpu/code.hpp"
#include "backends/cpu/tables.hpp"

namespace maskl::cpu {

/// One row of tiles of a sequence.
struct TileRow {
  std::int64_t b;
  std::int64_t row;
};

/// Every row that holds a query, for the first `sequences` sequences.
std::vector<TileRow> tile_rows_of(const abi::Batch& batch, std::int64_t sequences, std::int64_t height);

/// Tiles `first` up to `end` of a row, which are all partial or all full.
struct Run {
  std::int64_t first;
  std::int64_t end;
  Block block;
};

/// Receives each row of each of the mask's planes once, on any thread. Tiles outside the runs are empty.
using RowReceiver = std::function<void(TileRow row, std::int64_t h, std::span<const Run> runs)>;

struct Tiling {
  std::int64_t height;
  std::int64_t width;
  int threads;
};

/// `tables` are the mask's, and filled. Returns how many tiles had to be settled pair by pair.
std::int64_t classify_tiles(const passes::Optimised& program, const Code& code, const abi::Batch& batch,
                            const Tables& tables, const Tiling& tiling, const RowReceiver& receive);

/// The bits of a panel's first `rows` rows.
inline KeepBits rows_in_range(std::int64_t rows) {
  return static_cast<KeepBits>(rows >= panel_rows ? 0xffff : (1 << rows) - 1);
}

}  // namespace maskl::cpu
