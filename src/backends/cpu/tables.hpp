// The count and token tables of a mask or a score, and the frames that lead to them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "backends/cpu/code.hpp"
#include "runtime/host.hpp"

namespace maskl::cpu {

/// Where the rows of each sequence and head lie among all of them. A row is a token, or a tile of `tokens_per_row`.
/// Whatever the caller's lengths and starts hold, a sequence's rows lie inside.
class RowLayout {
 public:
  RowLayout(const abi::Axis& axis, runtime::Planes planes, std::int64_t tokens_per_row = 1);

  std::int64_t rows() const { return rows_per_head_ * planes_.heads; }
  std::int64_t first_row(std::int64_t b, std::int64_t h) const;

 private:
  abi::Axis axis_;
  runtime::Planes planes_;
  std::int64_t tokens_per_row_;
  std::int64_t rows_per_head_;
};

/// A `limit` error if it overflows.
std::size_t checked_bytes(std::size_t before, std::int64_t rows, std::int64_t bytes_per_row);

/// Calls visit(token, value) for tokens `first` up to `end`.
template <class Visit>
void for_each_token(TokenFunction* function, const Frame& frame, std::int64_t first, std::int64_t end, Visit visit) {
  std::array<Cell, panel_rows> values{};
  for (; first < end; first += panel_rows) {
    function(frame.data(), first, values.data());
    for (int lane = 0; lane < panel_rows && first + lane < end; ++lane) visit(first + lane, values[lane]);
  }
}

class Tables {
 public:
  /// It keeps references to all three.
  Tables(const ir::Graph& graph, const passes::Hoisted& part, const runtime::Problem& problem);

  /// A multiple of 8.
  std::size_t bytes() const { return bytes_; }
  /// Says where the tables are, and which code will run on the frames. Only fill() writes to the tables.
  void place(const void* memory, const Code& code);
  void fill(std::span<TokenFunction* const> functions, int threads) const;

  /// Makes `frame` that of a sequence and a head, and returns their first pair.
  ir::Point point_frame_at(Frame& frame, std::int64_t b, std::int64_t h) const;

 private:
  struct Counts {
    runtime::Planes planes;
    const Tensor* tensor;
    std::int64_t entries;
    std::size_t offset;
  };
  struct Tokens {
    runtime::Planes planes;
    RowLayout layout;
    std::size_t offset;
  };

  std::int32_t* counts_at(std::size_t table, std::int64_t b, std::int64_t h) const;
  std::byte* tokens_at(std::size_t table, std::int64_t b, std::int64_t h) const;
  void fill_counts(std::size_t table, int threads) const;
  void fill_tokens(std::size_t table, TokenFunction* function, int threads) const;

  const ir::Graph& graph_;
  const passes::Hoisted& part_;
  const runtime::Problem& problem_;
  Slots slots_;
  Frame shared_frame_;
  std::vector<Counts> counts_;
  std::vector<Tokens> tokens_;
  std::size_t bytes_ = 0;
  std::byte* memory_ = nullptr;
};

}  // namespace maskl::cpu
