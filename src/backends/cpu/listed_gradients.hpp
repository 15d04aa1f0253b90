// Backward over the pairs that lists select. Its sums are in f32, and join those of the tiles before they are rounded.
#pragma once

#include <cstdint>
#include <vector>

#include "backends/cpu/lists.hpp"
#include "backends/cpu/tile_gradient.hpp"

namespace maskl::cpu {

/// dk and dv, for every key of the batch.
class ListedKeySums {
 public:
  explicit ListedKeySums(const Pass& call);

  /// Each is followed by those of the sequence's later keys.
  float* dk(std::int64_t b, std::int64_t kv_head, std::int64_t key) {
    return dk_.data() + index_of(b, kv_head, key) * call_.kernel_key.head_dim;
  }
  float* dv(std::int64_t b, std::int64_t kv_head, std::int64_t key) {
    return dv_.data() + index_of(b, kv_head, key) * call_.kernel_key.value_dim;
  }

 private:
  std::int64_t index_of(std::int64_t b, std::int64_t kv_head, std::int64_t key) const {
    return kv_head * first_keys_.back() + first_keys_[b] + key;
  }

  const Pass& call_;
  std::vector<std::int64_t> first_keys_{0};
  std::vector<float> dk_;
  std::vector<float> dv_;
};

/// One thread's state. Each call leaves `tile` with other queries.
class ListedSweeper {
 public:
  ListedSweeper(const Pass& call, TileGradient& tile);

  void add_weights(const Item& item, double* totals);
  /// Returns the item's dq as [row][dim], and adds to a share of the parameters' sums.
  const float* sweep_row(const Item& item, std::int64_t share);
  /// Reads all the lists of a key head for one share of its keys. A key's sum has one order whatever the shares are,
  /// and no list is inverted.
  void sweep_keys(std::int64_t b, std::int64_t kv_head, KeyShare share, ListedKeySums& sums);

 private:
  /// Adds each key's weighted sum of `rows` to its own row of `sums`.
  void scatter(Vectors rows, const float* weights, const Tokens& keys, float* sums) const;

  const Pass& call_;
  TileGradient& tile_;
  ListReader reader_;
  std::vector<float> dq_;
  std::array<float, panel_rows> ones_{};
};

}  // namespace maskl::cpu
