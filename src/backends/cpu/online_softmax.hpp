// Attention of some queries over some of their keys, and the merging of such parts by their top scores.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "backends/cpu/tile.hpp"

namespace maskl::cpu {

/// For each row: its top score, the total of its weights relative to that, and its weighted sum of values.
class PartialRows {
 public:
  /// Starts again, with no keys.
  void clear(int rows, int dim);

  /// Adds a part of one row, whose sums are `step` apart. A part without weight changes no bit.
  void merge(int row, float top, float total, const float* sums, int step);
  void merge(const PartialRows& other);

  float top(int row) const { return top_[row]; }
  float total(int row) const { return total_[row]; }
  /// They mean nothing while the total is 0.
  const float* sums(int row) const { return sums_.data() + row * dim_; }

 private:
  int rows_ = 0;
  int dim_ = 0;
  std::array<float, tile_rows> top_{};
  std::array<float, tile_rows> total_{};
  std::vector<float> sums_;
};

/// One thread's state.
class OnlineSoftmax {
 public:
  explicit OnlineSoftmax(const Pass& call);

  /// Returns the first pair of the sequence and head.
  const ir::Point& point_at(std::int64_t b, std::int64_t h);
  /// For a tile of the plan.
  TileMask mask_of(Block block) const { return {block == Block::full ? nullptr : call_.plan.mask(), &mask_frame_}; }
  void load_queries(const Queries& queries);

  /// Merges, into the rows of `result` from `first` on, the attention over the tiles that `walk` gives to add().
  /// It may walk twice.
  void attend(const std::function<void()>& walk, PartialRows& result, int first = 0);
  void add(const Tokens& keys, TileMask mask);

 private:
  /// Where a row starts in queries_ or out_, whose elements are then element_step() apart.
  int start_of(int row, int dim) const { return by_row_ ? row * dim : start_in_panels(row, dim); }
  int element_step() const { return by_row_ ? 1 : panel_rows; }
  int panels() const { return panels_of(rows_); }

  void start(bool is_careful);
  void step(const Tokens& keys, int first_panel, int panels, int first, int end, const KeepBits* keep);
  void note_reached(int panel, const float* scores, const KeepBits* keep, int count);
  void gather_carefully(Vectors values, int first_panel, int panels);
  void gather(Vectors values, int first_panel, int panels);

  const Pass& call_;
  const int head_dim_;
  const int value_dim_;

  ir::Point at_;
  Frame mask_frame_;
  Frame score_frame_;
  std::int64_t kv_head_ = 0;
  std::int64_t first_row_ = 0;
  int rows_ = 0;
  bool by_row_ = false;
  bool is_careful_ = false;

  TokenTile keys_;
  TokenTile values_;
  std::vector<float> query_;
  Buffer queries_;
  Buffer scores_;
  Buffer out_;
  KeptPairs kept_;
  /// In a careful step, the rows of each of its panels that each key can reach.
  std::array<std::array<KeepBits, tile_columns>, tile_panels> reached_{};
  std::array<float, tile_rows> top_{};
  std::array<float, tile_rows> total_{};
  std::array<float, tile_rows> rescale_{};
};

}  // namespace maskl::cpu
