// What the forward and backward passes share: a tile's tokens, and its kept pairs.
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

/// Which of the Math's products some queries take.
enum class Method : std::uint8_t { by_row, by_panel, by_pairs };

/// The one for more than most_single_rows queries.
Method method_for_panels(const Pass& call);

/// Up to tile_rows neighbours, counted from their sequence's first.
struct Queries {
  /// A whole row of tiles.
  static Queries of(const Pass& call, std::int64_t row, std::int64_t q_len) {
    const int count = tokens_in_tile(row, q_len);
    // The methods round differently, and a row's company depends on how its prompt was cut into chunks.
    const bool is_few = count <= most_single_rows && !call.batch_invariant;
    return {row * tile_rows, count, is_few ? Method::by_row : method_for_panels(call)};
  }

  bool by_row() const { return method == Method::by_row; }
  int panels() const { return panels_of(count); }
  /// What their products count.
  int units() const { return by_row() ? count : panels(); }
  const Products& products(const Math& math) const {
    return by_row() ? math.by_row : (method == Method::by_pairs ? *math.by_pairs : math.by_panel);
  }

  std::int64_t first = 0;
  int count = 0;
  Method method = Method::by_panel;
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

  /// Calls visit(token, place, length) for each run of neighbours.
  template <class Visit>
  void for_each_run(Visit visit) const {
    for (int at = 0; at < count;) {
      int length = are_in_order ? count : 1;
      while (at + length < count && each[at + length] == each[at] + length) ++length;
      visit(each[at], at, length);
      at += length;
    }
  }

  std::array<std::int32_t, tile_columns> each{};
  int count = 0;
  bool are_in_order = false;  ///< Known to be one run.
};

/// Where a token starts in panels of [dim][panel_rows].
inline int start_in_panels(int token, int dim) { return token / panel_rows * panel_rows * dim + token % panel_rows; }

struct KeptPairs {
  void find(TileMask mask, const Queries& queries, const Tokens& keys);
  bool is_empty() const { return by_any_panel == decltype(by_any_panel){}; }

  std::array<std::array<KeepBits, tile_columns>, tile_panels> by_panel{};
  std::array<KeepBits, tile_columns> by_any_panel{};
};

/// Applies the call's dropout, if it has any, to the panel at that row of a sequence.
void apply_dropout(const Pass& call, const ir::Point& sequence, std::int64_t row, const Tokens& keys, float* panel);

}  // namespace maskl::cpu
