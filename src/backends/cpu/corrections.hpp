// An LSE near -1e9, as in a row whose keys all carry such a penalty, has lost the log of the row's total to rounding.
// Weights that are computed from it then add up to that total, not to 1. Backward multiplies them by these factors.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <vector>

#include "backends/cpu/tile.hpp"

namespace maskl::cpu {

class Corrections {
 public:
  explicit Corrections(const Pass& call);

  /// Only if an LSE of the item is coarse, `add_weights` is called to add up each row's weights as they stand.
  /// Different items may be found side by side.
  void find(const Item& item, const std::function<void(double* totals)>& add_weights);
  /// One for each of the queries, which lie in one row of tiles; or null if they need none.
  const float* of(std::int64_t b, std::int64_t h, const Queries& queries) const;

 private:
  using Factors = std::array<float, tile_rows>;
  std::int64_t index_of(const Item& item) const {
    return item.h * first_rows_.back() + first_rows_[item.row.b] + item.row.row;
  }

  const Pass& call_;
  std::vector<std::int64_t> first_rows_{0};
  std::vector<std::unique_ptr<Factors>> factors_;
};

}  // namespace maskl::cpu
