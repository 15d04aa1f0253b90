// Attention of some queries over some of their keys, and the merging of such parts by their top scores.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "backends/cpu/token_reader.hpp"

namespace maskl::cpu {

/// For each row: its top score, the total of its weights relative to that, and its weighted sum of values.
class PartialRows {
 public:
  /// Starts again, with no keys.
  void clear(int rows, int dim);

  /// Adds a part of one row. A part without weight changes no bit.
  void merge(int row, float top, float total, const float* sums);
  void merge(const PartialRows& other);

  float top(int row) const { return top_[row]; }
  float total(int row) const { return total_[row]; }
  /// They mean nothing while the total is 0.
  const float* sums(int row) const { return sums_.data() + row * dim_; }
  const float* zeros() const { return sums(rows_); }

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
  /// Rows to ask for during the last tile of each walk. It keeps the pointers.
  void expect(Prefetcher::Upcoming upcoming) { after_tiles_ = upcoming; }

  /// Merges, into the rows of `result` from `first` on, the attention over the tiles that `walk` gives to add().
  /// It may walk twice.
  void attend(const std::function<void()>& walk, PartialRows& result, int first = 0);
  /// `kept` is null for a full tile.
  void add(const Tokens& keys, const KeptPairs* kept);

 private:
  /// A tile whose rows have been found. It waits its turn while they are fetched.
  struct Tile {
    Tokens tokens;
    bool is_full = false;
    KeptPairs kept;
    StoredRows keys, values;
  };
  /// The keys of one step.
  struct Keys {
    const Tokens& tokens;
    Vectors keys, values;
    const KeepBits* keep;  ///< Null if every row keeps them all.
  };

  int sum_count() const { return (group_.by_row() ? group_.count : group_.panels() * panel_rows) * value_dim_; }

  void walk_tiles(const std::function<void()>& walk, bool is_careful);
  void take_waiting_tile(Prefetcher::Upcoming upcoming);
  void take_kept(const Keys& all, int panel);
  void step(const Keys& keys, int first_panel, int panels);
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
  Queries group_;
  float scale_ = 1;
  bool is_careful_ = false;

  TokenReader query_reader_;
  TokenReader tail_reader_;
  TokenReader key_reader_;
  TokenReader value_reader_;
  std::array<Tile, 2> tiles_;
  Tile* waiting_ = nullptr;
  Prefetcher prefetcher_;
  Prefetcher::Upcoming after_tiles_{};
  Buffer queries_;
  Buffer scores_;
  Buffer out_;
  Buffer out_rows_;
  /// In a careful step, the rows of each of its panels that each key can reach.
  std::array<std::array<KeepBits, tile_columns>, tile_panels> reached_{};
  std::array<float, tile_rows> top_{};
  std::array<float, tile_rows> total_{};
  std::array<float, tile_rows> rescale_{};
};

}  // namespace maskl::cpu
