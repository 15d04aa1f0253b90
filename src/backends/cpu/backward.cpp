#include "backends/cpu/backward.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/cpu/threads.hpp"
#include "core/floats.hpp"

namespace maskl::cpu {
namespace {

using runtime::GradientOperands;
using runtime::Rows;

static_assert(tile_rows == tile_columns, "queries and keys share TokenTile, and a tile is transposed in panels");

int panels_of(int tokens) { return static_cast<int>(runtime::ceil_div(tokens, panel_rows)); }

int tokens_in_tile(std::int64_t tile, std::int64_t length) {
  return static_cast<int>(std::min<std::int64_t>(tile_rows, length - tile * tile_rows));
}

float float_at(const Rows& rows, const ir::Point& at, std::int64_t row) {
  return load_float(rows.data, DType::f32, runtime::index_of(rows, at.b, at.h, at.q_start + row));
}

void put_in_panels(Vectors tokens, float scale, float* panels) {
  for (int token = 0; token < tokens.count; ++token) {
    float* target = panels + start_in_panels(token, tokens.dim);
    for (int d = 0; d < tokens.dim; ++d) target[d * panel_rows] = tokens.each[token][d] * scale;
  }
}

/// The running gradient of a tile of tokens, in panels.
class Sum {
 public:
  Sum(const Pass& call, const Rows& target, int dim, float scale)
      : call_(call), target_(target), dim_(dim), scale_(scale), panels_(static_cast<std::size_t>(tile_rows) * dim) {
    ones_.fill(1);
  }

  void start(int tokens) {
    tokens_ = tokens;
    std::fill_n(panels_.get(), panels_of(tokens) * panel_rows * dim_, 0);
  }

  /// `weights` has this side's tokens across lanes, and a step for each of the others.
  void add(Vectors others, const float* weights) {
    call_.math.by_panel.gather(others, weights, ones_.data(), panels_of(tokens_), panels_.get());
  }

  void write(std::int64_t b, std::int64_t head, std::int64_t first_token) const {
    for (int token = 0; token < tokens_; ++token) {
      const std::int64_t index = runtime::index_of(target_, b, head, first_token + token);
      const float* sums = panels_.get() + start_in_panels(token, dim_);
      for (int d = 0; d < dim_; ++d) {
        store_float(target_.data, call_.signature.dtype, index + d * target_.dim_stride, sums[d * panel_rows] * scale_);
      }
    }
  }

 private:
  const Pass& call_;
  const Rows& target_;
  int dim_;
  float scale_;
  int tokens_ = 0;
  Buffer panels_;
  std::array<float, tile_rows> ones_{};
};

/// One thread's state.
class Sweeper {
 public:
  Sweeper(const Pass& call, const GradientOperands& gradients, const ParameterSums& sums)
      : call_(call), gradients_(gradients), sums_(sums), read_slopes_(sums.reads()) {}

  /// Writes dq for a row of tiles, and adds to a share of the parameters' sums.
  void sweep_row(TileRow row, std::int64_t h, std::int64_t share) {
    point_at(row.b, h);
    load_queries(row.row);
    dq_.start(rows_);
    call_.plan.for_each_tile(row, h, runtime::ceil_div(at_.kv_len, tile_columns),
                             [&](std::int64_t column, Block block) {
                               differentiate(column, block, share);
                               dq_.add(k_.vectors(0, keys_), d_scores_.get());
                             });
    dq_.write(row.b, h, at_.q_start + first_row_);
  }

  /// Writes dk and dv for a column of tiles, which every query head of the group adds to.
  void sweep_column(std::int64_t b, std::int64_t column, std::int64_t kv_head) {
    const abi::Extent keys = abi::sequence_of(call_.batch, static_cast<abi::i32>(b)).kv;
    for (Sum* sum : {&dk_, &dv_}) sum->start(tokens_in_tile(column, keys.len));
    for (std::int64_t h = kv_head * group_; h < (kv_head + 1) * group_; ++h) {
      point_at(b, h);
      for (std::int64_t row = 0; row * tile_rows < at_.q_len; ++row) {
        const Block block = call_.plan.tile({b, row}, h, column);
        if (block == Block::empty) continue;
        load_queries(row);
        differentiate(column, block, std::nullopt);
        dv_.add(d_out_.vectors(0, rows_), transposed(weights_));
        dk_.add(q_.vectors(0, rows_), transposed(d_scores_));
      }
    }
    for (const Sum* sum : {&dk_, &dv_}) sum->write(b, kv_head, keys.start + column * tile_columns);
  }

  /// A sink is a score whose value is 0.
  float sink_gradient(std::int64_t h) {
    const double sink = runtime::value_of(call_.operands.sinks, h);
    if (sink == -std::numeric_limits<double>::infinity()) return 0;
    double total = 0;
    for (const TileRow row : tile_rows_of(call_.batch, call_.batch.sequences, tile_rows)) {
      point_at(row.b, h);
      load_row_terms(row.row);
      for (int i = 0; i < rows_; ++i) total -= std::exp(sink - lse_[i]) * baselines_[i];
    }
    return static_cast<float>(total);
  }

 private:
  void point_at(std::int64_t b, std::int64_t h) {
    at_ = call_.plan.tables().point_frame_at(mask_frame_, b, h);
    if (call_.code.derivatives != nullptr) call_.score_tables.point_frame_at(score_frame_, b, h);
  }

  /// A row's baseline is the weighted mean of its weights' gradients, less what arrives through its LSE.
  void load_row_terms(std::int64_t row) {
    first_row_ = row * tile_rows;
    rows_ = tokens_in_tile(row, at_.q_len);
    for (TokenTile* tile : {&out_, &d_out_}) tile->load(at_.b, at_.h, at_.q_start + first_row_, rows_);
    const Vectors out = out_.vectors(0, rows_);
    const Vectors d_out = d_out_.vectors(0, rows_);
    for (int i = 0; i < rows_; ++i) {
      lse_[i] = float_at(call_.operands.lse, at_, first_row_ + i);
      baselines_[i] = call_.math.dot(out.each[i], d_out.each[i], value_dim_);
      if (gradients_.d_lse.data != nullptr) baselines_[i] -= float_at(gradients_.d_lse, at_, first_row_ + i);
    }
  }

  void load_queries(std::int64_t row) {
    load_row_terms(row);
    q_.load(at_.b, at_.h, at_.q_start + first_row_, rows_);
    put_in_panels(q_.vectors(0, rows_), call_.operands.scale, q_panels_.get());
    put_in_panels(d_out_.vectors(0, rows_), 1, d_out_panels_.get());
  }

  /// Fills weights_, as dropout leaves them, and d_scores_, the gradients of the scaled logits.
  void differentiate(std::int64_t column, Block block, std::optional<std::int64_t> share) {
    const std::int64_t first_key = column * tile_columns;
    keys_ = tokens_in_tile(column, at_.kv_len);
    kept_.find(call_.code, mask_frame_, block, first_row_, rows_, first_key, keys_);
    for (TokenTile* tile : {&k_, &v_}) {
      tile->load(at_.b, at_.h / group_, at_.kv_start + first_key, keys_, kept_.by_any_panel.data());
    }
    const Math& math = call_.math;
    math.by_panel.score(k_.vectors(0, keys_), q_panels_.get(), panels_of(rows_), weights_.get());
    math.by_panel.score(v_.vectors(0, keys_), d_out_panels_.get(), panels_of(rows_), d_scores_.get());

    for (int panel = 0; panel < panels_of(rows_); ++panel) {
      const int row = panel * panel_rows;
      float* weights = weights_.get() + panel * panel_scores;
      float* d_scores = d_scores_.get() + panel * panel_scores;
      DerivativesFunction* const derivatives = call_.code.derivatives;
      if (derivatives != nullptr) {
        derivatives(score_frame_.data(), first_row_ + row, first_key, keys_, weights, slopes_.get(),
                    read_slopes_.data());
      }
      apply_dropout(call_, at_, first_row_ + row, first_key, keys_, d_scores);
      math.softmax_gradient(weights, kept_.by_panel[panel].data(), keys_, &lse_[row], &baselines_[row], d_scores);
      apply_dropout(call_, at_, first_row_ + row, first_key, keys_, weights);
      if (share) sums_.add(*share, d_scores, read_slopes_.data(), keys_);
      if (derivatives != nullptr) math.chain(slopes_.get(), keys_, d_scores);
    }
  }

  /// The same tile with keys across lanes.
  const float* transposed(const Buffer& tile) const {
    for (int row = 0; row < rows_; ++row) {
      const float* source = tile.get() + start_in_panels(row, tile_columns);
      for (int first = 0; first < keys_; first += panel_rows) {
        float* target = transposed_.get() + start_in_panels(first, tile_rows) + row * panel_rows;
        for (int lane = 0; lane < panel_rows; ++lane) target[lane] = source[(first + lane) * panel_rows];
      }
    }
    return transposed_.get();
  }

  static constexpr std::size_t tile_scores = std::size_t{tile_panels} * panel_scores;

  const Pass& call_;
  const GradientOperands& gradients_;
  const ParameterSums& sums_;
  const DType dtype_ = call_.signature.dtype;
  const int head_dim_ = call_.signature.head_dim;
  const int value_dim_ = call_.signature.value_dim;
  const std::int64_t group_ = call_.batch.heads / call_.batch.kv_heads;

  ir::Point at_;
  Frame mask_frame_;
  Frame score_frame_;
  std::int64_t first_row_ = 0;
  int rows_ = 0;
  int keys_ = 0;

  TokenTile q_{call_.math, call_.operands.q, dtype_, head_dim_};
  TokenTile k_{call_.math, call_.operands.k, dtype_, head_dim_};
  TokenTile v_{call_.math, call_.operands.v, dtype_, value_dim_};
  TokenTile out_{call_.math, call_.operands.out, dtype_, value_dim_};
  TokenTile d_out_{call_.math, gradients_.d_out, dtype_, value_dim_};
  Buffer q_panels_{static_cast<std::size_t>(tile_rows) * head_dim_};
  Buffer d_out_panels_{static_cast<std::size_t>(tile_rows) * value_dim_};
  std::array<float, tile_rows> lse_{};
  std::array<float, tile_rows> baselines_{};

  KeptPairs kept_;
  Buffer weights_{tile_scores};
  Buffer d_scores_{tile_scores};
  Buffer transposed_{tile_scores};
  Buffer slopes_{panel_scores};
  std::vector<ReadSlopes> read_slopes_;

  Sum dq_{call_, gradients_.dq, head_dim_, call_.operands.scale};
  Sum dk_{call_, gradients_.dk, head_dim_, call_.operands.scale};
  Sum dv_{call_, gradients_.dv, value_dim_, 1};
};

void fill_with_zeros(const Rows& rows, std::int64_t heads, int dim, DType dtype, int threads) {
  for_each_task(rows.outer_count * heads, threads, [&](std::int64_t plane) {
    for (std::int64_t row = 0; row < rows.row_count; ++row) {
      const std::int64_t index = runtime::index_of(rows, plane / heads, plane % heads, row);
      for (int d = 0; d < dim; ++d) store_float(rows.data, dtype, index + d * rows.dim_stride, 0);
    }
  });
}

bool uses_every_row(const abi::Axis& axis, const Rows& rows) {
  return axis.starts == nullptr && axis.used == nullptr && axis.max_len == rows.row_count;
}

void run_sweeps(const Pass& call, const GradientOperands& gradients, const ParameterSums& sums, int threads) {
  const abi::Batch& batch = call.batch;
  const auto sweep = [&](std::int64_t count, const std::function<void(Sweeper&, std::int64_t)>& work) {
    share_tasks(count, threads, [&](Tasks& tasks) {
      Sweeper sweeper(call, gradients, sums);
      while (const std::optional<std::int64_t> task = tasks.next()) work(sweeper, *task);
    });
  };

  // Under most masks the last rows and the first columns are the longest, so they go first.
  std::vector<TileRow> rows = tile_rows_of(batch, batch.sequences, tile_rows);
  std::ranges::reverse(rows);
  const std::int64_t row_count = std::ssize(rows) * batch.heads;
  const std::int64_t shares = sums.reads() > 0 ? std::min(sums.shares(), row_count) : row_count;
  sweep(shares, [&](Sweeper& sweeper, std::int64_t share) {
    for (std::int64_t row = share; row < row_count; row += shares) {
      sweeper.sweep_row(rows[row % std::ssize(rows)], row / std::ssize(rows), share);
    }
  });

  std::vector<std::pair<abi::i32, std::int64_t>> columns;
  for (abi::i32 b = 0; b < batch.sequences; ++b) {
    const std::int64_t count = runtime::ceil_div(abi::sequence_of(batch, b).kv.len, tile_columns);
    for (std::int64_t column = 0; column < count; ++column) columns.emplace_back(b, column);
  }
  sweep(std::ssize(columns) * batch.kv_heads, [&](Sweeper& sweeper, std::int64_t task) {
    const auto [b, column] = columns[task % std::ssize(columns)];
    sweeper.sweep_column(b, column, task / std::ssize(columns));
  });

  if (gradients.d_sinks == nullptr) return;
  sweep(batch.heads, [&](Sweeper& sweeper, std::int64_t h) { gradients.d_sinks[h] = sweeper.sink_gradient(h); });
}

}  // namespace

void run_backward(const Pass& call, const GradientOperands& gradients, const ParameterSums& sums, int threads) {
  const abi::Batch& batch = call.batch;
  const Signature& signature = call.signature;
  const bool has_queries = runtime::has_queries(batch);
  if (!has_queries || !uses_every_row(batch.q, gradients.dq)) {
    fill_with_zeros(gradients.dq, batch.heads, signature.head_dim, signature.dtype, threads);
  }
  if (!has_queries || !uses_every_row(batch.kv, gradients.dk)) {
    fill_with_zeros(gradients.dk, batch.kv_heads, signature.head_dim, signature.dtype, threads);
    fill_with_zeros(gradients.dv, batch.kv_heads, signature.value_dim, signature.dtype, threads);
  }
  if (gradients.d_sinks != nullptr) std::fill_n(gradients.d_sinks, batch.heads, 0);
  if (has_queries) run_sweeps(call, gradients, sums, threads);
  sums.write(gradients);
}

}  // namespace maskl::cpu
