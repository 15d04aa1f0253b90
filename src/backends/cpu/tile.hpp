// What the forward and backward passes share: a tile's operands as f32, and its kept pairs.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <new>
#include <optional>

#include "backends/cpu/math/math.hpp"
#include "backends/cpu/plan.hpp"
#include "runtime/kernel_key.hpp"
#include "runtime/tensor_order.hpp"

namespace maskl::cpu {

struct Lists;

/// One call of either pass.
struct Pass {
  const Code& code;  ///< The score's.
  const Math& math;
  const runtime::KernelKey& kernel_key;
  const abi::Batch& batch;
  const TilePlan& plan;
  const Lists* lists;  ///< Null unless the mask selects keys, which the plan then leaves out.
  const Tables& score_tables;
  const runtime::Operands& operands;
  bool batch_invariant;
};

/// As runtime::index_of(), for a row that may be a slot of a reordered program. Nothing for padding.
inline std::optional<std::int64_t> find_row(const runtime::Rows& rows, std::int64_t b, std::int64_t head,
                                            std::int64_t row) {
  if (rows.order != nullptr)
    row = token_in(rows.order->rows, static_cast<abi::i32>(b), static_cast<abi::i32>(head), static_cast<abi::i32>(row));
  return row < 0 ? std::nullopt : std::optional(runtime::index_of(rows, b, head, row));
}

/// Of the LSE or its gradient.
float float_in(const runtime::Rows& rows, std::int64_t b, std::int64_t head, std::int64_t row);

/// Zeroed floats on a cache line's edge, so that no vector straddles two lines.
class Buffer {
 public:
  explicit Buffer(std::size_t count) : data_(new (alignment) float[count]()) {}
  float* get() const { return data_.get(); }

 private:
  static constexpr std::align_val_t alignment{64};
  struct Delete {
    void operator()(float* data) const { ::operator delete[](data, alignment); }
  };
  std::unique_ptr<float, Delete> data_;
};

/// A row of tiles of one head.
struct Item {
  TileRow row;
  std::int64_t h;
};

/// Up to this many queries are quicker one by one than as a panel.
inline constexpr int most_single_rows = 4;

static_assert(tile_rows == tile_columns, "queries and keys share Tokens, and a tile is transposed in panels");

inline int panels_of(int tokens) { return (tokens + panel_rows - 1) / panel_rows; }

inline int tokens_in_tile(std::int64_t tile, std::int64_t length) {
  return static_cast<int>(std::min<std::int64_t>(tile_rows, length - tile * tile_rows));
}

/// Up to tile_rows neighbours, counted from their sequence's first.
struct Queries {
  /// A whole row of tiles.
  static Queries of(const Pass& call, std::int64_t row, std::int64_t q_len) {
    const int count = tokens_in_tile(row, q_len);
    // The two ways round differently, and a row's company depends on how its prompt was cut into chunks.
    return {row * tile_rows, count, count <= most_single_rows && !call.batch_invariant};
  }

  std::int64_t first;
  int count;
  bool by_row;  ///< Which of the Math's products they take.
};

/// Which pairs of a tile are kept.
struct TileMask {
  MaskFunction* function;  ///< Null keeps all.
  const Frame* frame;
};

/// One side of a tile: up to tile_columns tokens, counted from their sequence's first.
struct Tokens {
  static Tokens in_order(std::int64_t first, int count);
  static Tokens of_tile(std::int64_t tile, std::int64_t length) {
    return in_order(tile * tile_columns, tokens_in_tile(tile, length));
  }

  /// Calls visit(token, place, length) for each run of neighbours from `first` up to `end`. Places count from `first`.
  template <class Visit>
  void for_each_run(int first, int end, Visit visit) const {
    for (int at = first; at < end;) {
      int length = are_in_order ? end - at : 1;
      while (at + length < end && each[at + length] == each[at] + length) ++length;
      visit(each[at], at - first, length);
      at += length;
    }
  }

  std::array<std::int32_t, tile_columns> each{};
  int count = 0;
  bool are_in_order = false;  ///< Known to be one run.
};

/// Where a token starts in panels of [dim][panel_rows].
inline int start_in_panels(int token, int dim) { return token / panel_rows * panel_rows * dim + token % panel_rows; }

/// Up to tile_columns tokens of a tensor as f32: in place where they already are, else copies.
class TokenTile {
 public:
  TokenTile(const Math& math, const runtime::Rows& rows, DType dtype, int dim, const runtime::PageTable& pages = {});

  /// A key that no row keeps is never read, so stale slots cannot matter. `wanted` is null if all are kept.
  void load(std::int64_t b, std::int64_t head, std::int64_t start, const Tokens& tokens,
            const KeepBits* wanted = nullptr);

  Vectors vectors(int first, int count) const { return {each_.data() + first, count, dim_}; }
  const float* zeros() const { return copies_.get() + tile_columns * dim_; }

 private:
  const Math& math_;
  const runtime::Rows& rows_;
  runtime::PageTable pages_;
  DType dtype_;
  int dim_;
  bool in_place_;
  Buffer copies_;
  std::array<const float*, tile_columns> each_{};
};

struct KeptPairs {
  /// Returns whether any pair is kept.
  bool find(TileMask mask, const Queries& queries, const Tokens& keys);

  std::array<std::array<KeepBits, tile_columns>, tile_panels> by_panel{};
  std::array<KeepBits, tile_columns> by_any_panel{};
};

/// Applies the call's dropout, if it has any, to the panel at that row of a sequence, for keys `first` up to `end`.
void apply_dropout(const Pass& call, const ir::Point& sequence, std::int64_t row, const Tokens& keys, int first,
                   int end, float* panel);

}  // namespace maskl::cpu
