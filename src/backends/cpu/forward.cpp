#include "backends/cpu/forward.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "backends/cpu/threads.hpp"
#include "core/floats.hpp"

namespace maskl::cpu {
namespace {

/// Up to this many queries are quicker one by one than as a panel.
constexpr int most_single_rows = 4;

/// One thread's state.
class RowOfTiles {
 public:
  explicit RowOfTiles(const Pass& call)
      : call_(call),
        operands_(call.operands),
        head_dim_(call.signature.head_dim),
        value_dim_(call.signature.value_dim),
        keys_(call.math, operands_.k, kv_dtype(), head_dim_, operands_.pages),
        values_(call.math, operands_.v, kv_dtype(), value_dim_, operands_.pages),
        query_(static_cast<std::size_t>(head_dim_)),
        queries_(static_cast<std::size_t>(tile_rows) * head_dim_),
        scores_(std::size_t{tile_panels} * panel_scores),
        out_(static_cast<std::size_t>(tile_rows) * value_dim_) {}

  void attend(TileRow row, std::int64_t h) {
    at_ = call_.plan.tables().point_frame_at(mask_frame_, row.b, h);
    if (call_.code.score != nullptr) call_.score_tables.point_frame_at(score_frame_, row.b, h);
    kv_head_ = h / (call_.batch.heads / call_.batch.kv_heads);
    first_row_ = row.row * tile_rows;
    rows_ = static_cast<int>(std::min<std::int64_t>(tile_rows, at_.q_len - first_row_));
    panels_ = static_cast<int>(runtime::ceil_div(rows_, panel_rows));
    start();
    call_.plan.for_each_tile(
        row, h, runtime::ceil_div(at_.kv_len, tile_columns), [&](std::int64_t column, Block block) {
          first_key_ = column * tile_columns;
          const auto count = static_cast<int>(std::min<std::int64_t>(tile_columns, at_.kv_len - first_key_));
          block == Block::full ? add_full_tile(count) : add_partial_tile(count);
        });
    finish();
  }

 private:
  DType kv_dtype() const { return call_.signature.kv_dtype.value_or(call_.signature.dtype); }
  bool by_row() const { return rows_ <= most_single_rows; }

  /// Where a row starts in queries_ or out_, whose elements are then element_step() apart.
  int start_of(int row, int dim) const { return by_row() ? row * dim : start_in_panels(row, dim); }
  int element_step() const { return by_row() ? 1 : panel_rows; }

  void start() {
    const float scale = operands_.scale * runtime::value_of(operands_.k_scale, kv_head_);
    std::fill_n(queries_.get(), panels_ * panel_rows * head_dim_, 0);
    std::fill_n(out_.get(), panels_ * panel_rows * value_dim_, 0);
    const int step = element_step();
    for (int row = 0; row < rows_; ++row) {
      const std::int64_t index = runtime::index_of(operands_.q, at_.b, at_.h, at_.q_start + first_row_ + row);
      call_.math.widen(operands_.q.data, call_.signature.dtype, index, operands_.q.dim_stride, head_dim_,
                       query_.data());
      float* scaled = queries_.get() + start_of(row, head_dim_);
      for (int d = 0; d < head_dim_; ++d) scaled[d * step] = query_[d] * scale;
    }
    // A sink is a first score, whose value is 0.
    const float sink = runtime::value_of(operands_.sinks, at_.h);
    top_.fill(sink);
    total_.fill(sink == -std::numeric_limits<float>::infinity() ? 0 : 1);
  }

  void load_caches(int count, const KeepBits* wanted) {
    keys_.load(at_.b, kv_head_, at_.kv_start + first_key_, count, wanted);
    values_.load(at_.b, kv_head_, at_.kv_start + first_key_, count, wanted);
  }

  void add_full_tile(int count) {
    load_caches(count, nullptr);
    add(0, panels_, 0, count, nullptr);
  }

  /// Each panel goes from the first key that it keeps to the last.
  void add_partial_tile(int count) {
    kept_.find(call_.code, mask_frame_, Block::partial, first_row_, rows_, first_key_, count);
    load_caches(count, kept_.by_any_panel.data());
    for (int panel = 0; panel < panels_; ++panel) {
      const KeepBits* keep = kept_.by_panel[panel].data();
      int first = 0;
      int end = count;
      while (first < end && keep[first] == 0) ++first;
      while (first < end && keep[end - 1] == 0) --end;
      if (first < end) add(panel, 1, first, end - first, keep + first);
    }
  }

  /// One step of online softmax, for some panels and some of the tile's keys.
  void add(int first_panel, int panels, int first, int count, const KeepBits* keep) {
    const Products& products = by_row() ? call_.math.by_row : call_.math.by_panel;
    const int units = by_row() ? rows_ : panels;
    const int first_row = first_panel * panel_rows;
    products.score(keys_.vectors(first, count), queries_.get() + first_row * head_dim_, units, scores_.get());
    for (int panel = 0; panel < panels; ++panel) {
      float* scores = scores_.get() + panel * panel_scores;
      const int row = first_row + panel * panel_rows;
      if (call_.code.score != nullptr)
        call_.code.score(score_frame_.data(), first_row_ + row, first_key_ + first, count, scores);
      call_.math.softmax(scores, keep, count, &top_[row], &total_[row], &rescale_[row]);
      apply_dropout(call_, at_, first_row_ + row, first_key_ + first, count, scores);
    }
    products.gather(values_.vectors(first, count), scores_.get(), &rescale_[first_row], units,
                    out_.get() + first_row * value_dim_);
  }

  void finish() {
    const runtime::Rows& out = operands_.out;
    const float value_scale = runtime::value_of(operands_.v_scale, kv_head_);
    const int step = element_step();
    for (int row = 0; row < rows_; ++row) {
      const std::int64_t token = at_.q_start + first_row_ + row;
      const std::int64_t index = runtime::index_of(out, at_.b, at_.h, token);
      const float* sums = out_.get() + start_of(row, value_dim_);
      const float factor = value_scale / total_[row];
      for (int d = 0; d < value_dim_; ++d) {
        store_float(out.data, call_.signature.dtype, index + d * out.dim_stride,
                    total_[row] == 0 ? 0 : sums[d * step] * factor);
      }
      if (operands_.lse.data == nullptr) continue;
      store_float(operands_.lse.data, DType::f32, runtime::index_of(operands_.lse, at_.b, at_.h, token),
                  top_[row] + std::log(total_[row]));
    }
  }

  const Pass& call_;
  const runtime::Operands& operands_;
  const int head_dim_;
  const int value_dim_;

  ir::Point at_;
  Frame mask_frame_;
  Frame score_frame_;
  std::int64_t kv_head_ = 0;
  std::int64_t first_row_ = 0;
  std::int64_t first_key_ = 0;
  int rows_ = 0;
  int panels_ = 0;

  TokenTile keys_;
  TokenTile values_;
  std::vector<float> query_;
  Buffer queries_;
  Buffer scores_;
  Buffer out_;
  KeptPairs kept_;
  std::array<float, tile_rows> top_{};
  std::array<float, tile_rows> total_{};
  std::array<float, tile_rows> rescale_{};
};

}  // namespace

void run_forward(const Pass& call, int threads) {
  // Neighbouring tasks share keys and values. Later rows go first, because under most masks they are the longest.
  std::vector<TileRow> rows = tile_rows_of(call.batch, call.batch.sequences, tile_rows);
  std::ranges::reverse(rows);
  const std::int64_t group = call.batch.heads / call.batch.kv_heads;
  share_tasks(std::ssize(rows) * call.batch.heads, threads, [&](Tasks& tasks) {
    RowOfTiles state(call);
    while (const std::optional<std::int64_t> task = tasks.next()) {
      const std::int64_t kv_head = *task / group / std::ssize(rows);
      state.attend(rows[*task / group % std::ssize(rows)], kv_head * group + *task % group);
    }
  });
}

}  // namespace maskl::cpu
