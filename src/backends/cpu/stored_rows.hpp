// Where a tensor keeps the rows of a tile, and asking for them before they are needed.
#pragma once

#include <array>
#include <cstdint>

#include "backends/cpu/tile.hpp"

namespace maskl::cpu {

struct StoredRows {
  std::array<const void*, tile_columns> each;  ///< Left unset past `count`.
  int count = 0;
  int bytes = 0;  ///< Of a row, or 0 if its elements lie apart.
};

class RowFinder {
 public:
  RowFinder(const Math& math, const runtime::Rows& rows, DType dtype, int dim, const runtime::PageTable& pages = {});

  /// Gives `absent` for padding, for a page out of range, and for a token that is not `wanted`, unless that is null.
  void find(std::int64_t b, std::int64_t head, std::int64_t start, const Tokens& tokens, const KeepBits* wanted,
            const void* absent, StoredRows& found) const;

  RowFormat format() const { return format_; }

 private:
  const Math& math_;
  const runtime::Rows& rows_;
  runtime::PageTable pages_;
  RowFormat format_;
  int element_bytes_;
};

/// Stores a tile's results.
class RowWriter {
 public:
  RowWriter(const Pass& call, const runtime::Rows& rows, int dim)
      : math_(call.math), finder_(call.math, rows, call.kernel_key.dtype, dim) {}

  void find(std::int64_t b, std::int64_t head, std::int64_t start, const Tokens& tokens) {
    finder_.find(b, head, start, tokens, nullptr, nullptr, found_);
  }
  const StoredRows& found() const { return found_; }
  /// Stores row x factor, unless that token is padding.
  void write(int token, const float* row, float factor) const {
    if (const void* stored = found_.each[token]) math_.narrow(row, factor, finder_.format(), const_cast<void*>(stored));
  }

 private:
  const Math& math_;
  RowFinder finder_;
  StoredRows found_;
};

/// Asks for a few rows at a time, so that the waits for memory overlap the arithmetic between them.
class Prefetcher {
 public:
  using Upcoming = std::array<const StoredRows*, 2>;

  /// Either may be null. It keeps the pointers.
  void start(Upcoming upcoming) {
    upcoming_ = upcoming;
    next_ = 0;
    row_ = 0;
  }
  void fetch(int rows);

 private:
  Upcoming upcoming_{};
  std::size_t next_ = 0;
  int row_ = 0;
};

}  // namespace maskl::cpu
