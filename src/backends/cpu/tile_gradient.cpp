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
  group_ = group;
  factors_ = corrections_.of(at_.b, at_.h, group);
  const Tokens tokens = Tokens::in_order(group.first, group.count);
  const auto load = [&](TokenReader& reader, StoredRows& stored, float* laid_out) {
    reader.find(at_.b, at_.h, at_.q_start, tokens, nullptr, stored);
    const Vectors floats = reader.floats(stored);
    if (laid_out != nullptr)
      lay_out(call_.math, group.method, group.method == Method::by_pairs ? reader.pairs(stored) : floats, 0, floats.dim,
              laid_out);
    return floats;
  };
  queries_ = load(q_reader_, stored_queries_, laid_out_q_.get());
  d_out_ = load(d_out_reader_, stored_d_out_, laid_out_d_out_.get());
  StoredRows stored_out;
  const Vectors out = load(out_reader_, stored_out, nullptr);
  for (int i = 0; i < group.count; ++i) {
    const std::int64_t row = at_.q_start + group.first + i;
    lse_[i] = float_in(call_.operands.lse, at_.b, at_.h, row);
    baselines_[i] = call_.math.dot(out[i], d_out_[i], value_dim_);
    if (gradients_.d_lse.data != nullptr) baselines_[i] -= float_in(gradients_.d_lse, at_.b, at_.h, row);
  }
}

Vectors TileGradient::keys() {
  if (keys_.dim != head_dim_) keys_ = k_reader_.floats(stored_keys_);
  return keys_;
}

/// Fills weights_ with the scaled logits, to the bit as forward had them, and d_scores_ with the weights' gradients.
bool TileGradient::multiply(const Tokens& keys, TileMask mask) {
  kept_.find(mask, group_, keys);
  if (kept_.is_empty()) return false;
  const std::int64_t kv_head = at_.h / (call_.batch.heads / call_.batch.kv_heads);
  k_reader_.find(at_.b, kv_head, at_.kv_start, keys, kept_.by_any_panel.data(), stored_keys_);
  v_reader_.find(at_.b, kv_head, at_.kv_start, keys, kept_.by_any_panel.data(), stored_values_);
  keys_ = k_reader_.read(stored_keys_, group_.method);
  const Products& products = group_.products(call_.math);
  products.score(keys_, laid_out_q_.get(), call_.operands.scale, group_.units(), weights_.get());
  products.score(v_reader_.read(stored_values_, group_.method), laid_out_d_out_.get(), 1, group_.units(),
                 d_scores_.get());
  return true;
}

/// Turns a panel's logits into weights, and their gradients into those of the scores.
void TileGradient::weigh(const Tokens& keys, int panel) {
  const int row = panel * panel_rows;
  float* weights = weights_.get() + panel * panel_scores;
  float* d_scores = d_scores_.get() + panel * panel_scores;
  if (DerivativesFunction* const derivatives = call_.code.derivatives) {
    keys.for_each_run([&](std::int64_t key, int place, int length) {
      // The function writes each read's slopes from the start of its panel.
      const int first = place * panel_rows;
      ReadSlopes* reads = place == 0 ? read_slopes_.data() : run_slopes_.data();
      derivatives(score_frame_.data(), group_.first + row, key, length, weights + first, slopes_.get() + first, reads);
      for (std::size_t read = 0; place != 0 && read < read_slopes_.size(); ++read) {
        std::copy_n(reads[read].elements.begin(), length * panel_rows, read_slopes_[read].elements.begin() + first);
        std::copy_n(reads[read].slopes.begin(), length * panel_rows, read_slopes_[read].slopes.begin() + first);
      }
    });
  }
  apply_dropout(call_, at_, group_.first + row, keys, d_scores);
  call_.math.softmax_gradient(weights, kept_.by_panel[panel].data(), keys_.count, &lse_[row], &baselines_[row],
                              d_scores);
  if (factors_ == nullptr) return;
  for (int pair = 0; pair < keys_.count * panel_rows; ++pair) {
    if (row + pair % panel_rows >= group_.count) continue;
    weights[pair] *= factors_[row + pair % panel_rows];
    d_scores[pair] *= factors_[row + pair % panel_rows];
  }
}

bool TileGradient::differentiate(const Tokens& keys, TileMask mask, std::optional<std::int64_t> share) {
  if (!multiply(keys, mask)) return false;
  for (int panel = 0; panel < group_.panels(); ++panel) {
    weigh(keys, panel);
    float* d_scores = d_scores_.get() + panel * panel_scores;
    apply_dropout(call_, at_, group_.first + panel * panel_rows, keys, weights_.get() + panel * panel_scores);
    if (share) sums_.add(*share, d_scores, read_slopes_.data(), keys_.count);
    if (call_.code.derivatives != nullptr) call_.math.chain(slopes_.get(), keys_.count, d_scores);
  }
  return true;
}

void TileGradient::add_weights(const Tokens& keys, TileMask mask, double* totals) {
  if (!multiply(keys, mask)) return;
  for (int panel = 0; panel < group_.panels(); ++panel) weigh(keys, panel);
  for (int row = 0; row < group_.count; ++row) {
    const float* weights = weights_.get() + start_in_panels(row, tile_columns);
    for (int key = 0; key < keys_.count; ++key) totals[row] += weights[key * panel_rows];
  }
}

double TileGradient::sink_gradient(double sink) const {
  double total = 0;
  for (int i = 0; i < group_.count; ++i)
    total -= std::exp(sink - lse_[i]) * baselines_[i] * (factors_ != nullptr ? factors_[i] : 1);
  return total;
}

const float* TileGradient::transposed(const Buffer& tile) const {
  for (int row = 0; row < group_.count; row += panel_rows) {
    for (int key = 0; key < keys_.count; key += panel_rows) {
      call_.math.from_panel(tile.get() + start_in_panels(row, tile_columns) + key * panel_rows, panel_rows,
                            transposed_.get() + start_in_panels(key, tile_rows) + row * panel_rows);
    }
  }
  return transposed_.get();
}

}  // namespace maskl::cpu
