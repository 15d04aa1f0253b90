// What the forward and backward passes share: a tile's operands as f32, and its kept pairs.
#pragma once

#include <array>
#include <memory>
#include <new>

#include "backends/cpu/math/math.hpp"
#include "backends/cpu/plan.hpp"

namespace maskl::cpu {

/// One call of either pass.
struct Pass {
  const Code& code;
  const Math& math;
  const Signature& signature;
  const abi::Batch& batch;
  const TilePlan& plan;
  const Tables& score_tables;
  const runtime::Operands& operands;
};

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

/// Where a token starts in panels of [dim][panel_rows].
inline int start_in_panels(int token, int dim) { return token / panel_rows * panel_rows * dim + token % panel_rows; }

/// Up to tile_columns tokens of a tensor as f32: in place where they already are, else copies.
class TokenTile {
 public:
  TokenTile(const Math& math, const runtime::Rows& rows, DType dtype, int dim, const runtime::PageTable& pages = {});

  /// A key that no row keeps is never read, so stale slots cannot matter. `wanted` is null if all are kept.
  void load(std::int64_t b, std::int64_t head, std::int64_t first, int count, const KeepBits* wanted = nullptr);

  Vectors vectors(int first, int count) const { return {each_.data() + first, count, dim_}; }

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
  /// For the tile of `rows` x `keys` pairs at that row and key of a sequence. Only a partial one runs the mask.
  void find(const Code& code, const Frame& frame, Block block, std::int64_t first_row, int rows, std::int64_t first_key,
            int keys);

  std::array<std::array<KeepBits, tile_columns>, tile_panels> by_panel{};
  std::array<KeepBits, tile_columns> by_any_panel{};
};

/// Applies the call's dropout, if it has any, to a panel whose first pair is at that row and key of a sequence.
void apply_dropout(const Pass& call, const ir::Point& sequence, std::int64_t row, std::int64_t key, int keys,
                   float* panel);

}  // namespace maskl::cpu
