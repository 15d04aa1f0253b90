#include "backends/cpu/tile_gradient.hpp"

#include <algorithm>
#include <cmath>

namespace maskl::cpu {

TileGradient::TileGradient(const Pass& call, const runtime::GradientOperands& gradients, const ParameterSums& sums,
                           const Corrections& corrections)
    : call_(call),
      gradients_(gradients),
      sums_(sums),
      corrections_(corrections),
      read_slopes_(sums.reads()),
      run_slopes_(sums.reads()) {}

const ir::Point& TileGradient::point_at(std::int64_t b, std::int64_t h) {
  at_ = call_.plan.tables().point_frame_at(mask_frame_, b, h);
  if (call_.code.derivatives != nullptr) call_.score_tables.point_frame_at(score_frame_, b, h);
  return at_;
}

void TileGradient::load_queries(const Queries& group) {
  first_row_ = group.first;
  rows_ = group.count;
  by_row_ = group.by_row;
  factors_ = corrections_.of(at_.b, at_.h, group);
  const Tokens tokens = Tokens::in_order(first_row_, rows_);
  for (TokenTile* tile : {&q_, &out_, &d_out_}) tile->load(at_.b, at_.h, at_.q_start, tokens);
  const Vectors out = out_.vectors(0, rows_);
  for (int i = 0; i < rows_; ++i) {
    const std::int64_t row = at_.q_start + first_row_ + i;
    lse_[i] = float_in(call_.operands.lse, at_.b, at_.h, row);
    baselines_[i] = call_.math.dot(out.each[i], d_out().each[i], value_dim_);
    if (gradients_.d_lse.data != nullptr) baselines_[i] -= float_in(gradients_.d_lse, at_.b, at_.h, row);
  }
  lay_out(queries(), call_.operands.scale, scaled_q_.get());
  lay_out(d_out(), 1, laid_out_d_out_.get());
}

void TileGradient::lay_out(Vectors tokens, float scale, float* target) const {
  const int step = by_row_ ? 1 : panel_rows;
  for (int token = 0; token < tokens.count; ++token) {
    float* row = target + (by_row_ ? token * tokens.dim : start_in_panels(token, tokens.dim));
    for (int d = 0; d < tokens.dim; ++d) row[d * step] = tokens.each[token][d] * scale;
  }
}

/// Fills weights_ with the scaled logits, and d_scores_ with the weights' gradients.
bool TileGradient::multiply(const Tokens& keys, TileMask mask) {
  keys_ = keys.count;
  if (!kept_.find(mask, {first_row_, rows_, by_row_}, keys)) return false;
  const std::int64_t kv_head = at_.h / (call_.batch.heads / call_.batch.kv_heads);
  for (TokenTile* tile : {&k_, &v_}) tile->load(at_.b, kv_head, at_.kv_start, keys, kept_.by_any_panel.data());
  const Products& products = by_row_ ? call_.math.by_row : call_.math.by_panel;
  const int units = by_row_ ? rows_ : panels_of(rows_);
  products.score(k_.vectors(0, keys_), scaled_q_.get(), units, weights_.get());
  products.score(v_.vectors(0, keys_), laid_out_d_out_.get(), units, d_scores_.get());
  return true;
}

/// Turns a panel's logits into weights, and their gradients into those of the scores.
void TileGradient::weigh(const Tokens& keys, int panel) {
  const int row = panel * panel_rows;
  float* weights = weights_.get() + panel * panel_scores;
  float* d_scores = d_scores_.get() + panel * panel_scores;
  if (DerivativesFunction* const derivatives = call_.code.derivatives) {
    keys.for_each_run(0, keys_, [&](std::int64_t key, int place, int length) {
      // The function writes each read's slopes from the start of its panel.
      const int first = place * panel_rows;
      ReadSlopes* reads = place == 0 ? read_slopes_.data() : run_slopes_.data();
      derivatives(score_frame_.data(), first_row_ + row, key, length, weights + first, slopes_.get() + first, reads);
      for (std::size_t read = 0; place != 0 && read < read_slopes_.size(); ++read) {
        std::copy_n(reads[read].elements.begin(), length * panel_rows, read_slopes_[read].elements.begin() + first);
        std::copy_n(reads[read].slopes.begin(), length * panel_rows, read_slopes_[read].slopes.begin() + first);
      }
    });
  }
  apply_dropout(call_, at_, first_row_ + row, keys, 0, keys_, d_scores);
  call_.math.softmax_gradient(weights, kept_.by_panel[panel].data(), keys_, &lse_[row], &baselines_[row], d_scores);
  if (factors_ == nullptr) return;
  for (int pair = 0; pair < keys_ * panel_rows; ++pair) {
    if (row + pair % panel_rows >= rows_) continue;
    weights[pair] *= factors_[row + pair % panel_rows];
    d_scores[pair] *= factors_[row + pair % panel_rows];
  }
}

bool TileGradient::differentiate(const Tokens& keys, TileMask mask, std::optional<std::int64_t> share) {
  if (!multiply(keys, mask)) return false;
  for (int panel = 0; panel < panels_of(rows_); ++panel) {
    weigh(keys, panel);
    float* d_scores = d_scores_.get() + panel * panel_scores;
    apply_dropout(call_, at_, first_row_ + panel * panel_rows, keys, 0, keys_, weights_.get() + panel * panel_scores);
    if (share) sums_.add(*share, d_scores, read_slopes_.data(), keys_);
    if (call_.code.derivatives != nullptr) call_.math.chain(slopes_.get(), keys_, d_scores);
  }
  return true;
}

void TileGradient::add_weights(const Tokens& keys, TileMask mask, double* totals) {
  if (!multiply(keys, mask)) return;
  for (int panel = 0; panel < panels_of(rows_); ++panel) weigh(keys, panel);
  for (int row = 0; row < rows_; ++row) {
    const float* weights = weights_.get() + start_in_panels(row, tile_columns);
    for (int key = 0; key < keys_; ++key) totals[row] += weights[key * panel_rows];
  }
}

double TileGradient::sink_gradient(double sink) const {
  double total = 0;
  for (int i = 0; i < rows_; ++i)
    total -= std::exp(sink - lse_[i]) * baselines_[i] * (factors_ != nullptr ? factors_[i] : 1);
  return total;
}

const float* TileGradient::transposed(const Buffer& tile) const {
  for (int row = 0; row < rows_; ++row) {
    const float* source = tile.get() + start_in_panels(row, tile_columns);
    for (int first = 0; first < keys_; first += panel_rows) {
      float* target = transposed_.get() + start_in_panels(first, tile_rows) + row * panel_rows;
      for (int lane = 0; lane < panel_rows; ++lane) target[lane] = source[(first + lane) * panel_rows];
    }
  }
  return transposed_.get();
}

}  // namespace maskl::cpu
