#include "backends/cpu/online_softmax.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace maskl::cpu {
namespace {

constexpr float no_score = -std::numeric_limits<float>::infinity();

}  // namespace

void PartialRows::clear(int rows, int dim) {
  rows_ = rows;
  dim_ = dim;
  std::fill_n(top_.begin(), rows, no_score);
  std::fill_n(total_.begin(), rows, 0);
  sums_.resize(static_cast<std::size_t>(rows) * dim);
}

void PartialRows::merge(int row, float top, float total, const float* sums, int step) {
  if (total == 0) return;
  float* const own = sums_.data() + row * dim_;
  if (total_[row] == 0) {
    top_[row] = top;
    total_[row] = total;
    for (int d = 0; d < dim_; ++d) own[d] = sums[d * step];
    return;
  }
  const float new_top = std::max(top_[row], top);
  const float own_factor = std::exp(top_[row] - new_top);
  const float factor = std::exp(top - new_top);
  top_[row] = new_top;
  total_[row] = total_[row] * own_factor + total * factor;
  for (int d = 0; d < dim_; ++d) own[d] = own[d] * own_factor + sums[d * step] * factor;
}

void PartialRows::merge(const PartialRows& other) {
  for (int row = 0; row < rows_; ++row) merge(row, other.top(row), other.total(row), other.sums(row), 1);
}

OnlineSoftmax::OnlineSoftmax(const Pass& call)
    : call_(call),
      head_dim_(call.kernel_key.head_dim),
      value_dim_(call.kernel_key.value_dim),
      keys_(call.math, call.operands.k, call.kernel_key.kv_dtype, head_dim_, call.operands.pages),
      values_(call.math, call.operands.v, call.kernel_key.kv_dtype, value_dim_, call.operands.pages),
      query_(static_cast<std::size_t>(head_dim_)),
      queries_(static_cast<std::size_t>(tile_rows) * head_dim_),
      scores_(std::size_t{tile_panels} * panel_scores),
      out_(static_cast<std::size_t>(tile_rows) * value_dim_) {}

const ir::Point& OnlineSoftmax::point_at(std::int64_t b, std::int64_t h) {
  at_ = call_.plan.tables().point_frame_at(mask_frame_, b, h);
  if (call_.code.score != nullptr) call_.score_tables.point_frame_at(score_frame_, b, h);
  kv_head_ = h / (call_.batch.heads / call_.batch.kv_heads);
  return at_;
}

void OnlineSoftmax::load_queries(const Queries& queries) {
  first_row_ = queries.first;
  rows_ = queries.count;
  by_row_ = queries.by_row;
  const runtime::Operands& operands = call_.operands;
  const float scale = operands.scale * runtime::value_of(operands.q_scale, at_.b, kv_head_) *
                      runtime::value_of(operands.k_scale, at_.b, kv_head_);
  if (!by_row_) std::fill_n(queries_.get(), panels() * panel_rows * head_dim_, 0);
  const int step = element_step();
  const int front = head_dim_ - operands.tail_dim;
  for (int row = 0; row < rows_; ++row) {
    const std::optional<std::int64_t> index = find_row(operands.q, at_.b, at_.h, at_.q_start + first_row_ + row);
    if (!index) continue;
    call_.math.widen(operands.q.data, call_.kernel_key.q_dtype, *index, operands.q.dim_stride, front, query_.data());
    if (const runtime::Rows& tail = operands.q_tail; tail.data != nullptr) {
      const std::int64_t rest = find_row(tail, at_.b, at_.h, at_.q_start + first_row_ + row).value();
      call_.math.widen(tail.data, call_.kernel_key.q_dtype, rest, tail.dim_stride, operands.tail_dim,
                       query_.data() + front);
    }
    float* scaled = queries_.get() + start_of(row, head_dim_);
    for (int d = 0; d < head_dim_; ++d) scaled[d * step] = query_[d] * scale;
  }
}

void OnlineSoftmax::start(bool is_careful) {
  is_careful_ = is_careful;
  std::fill_n(out_.get(), (by_row_ ? rows_ : panels() * panel_rows) * value_dim_, 0);
  std::fill_n(top_.begin(), panels() * panel_rows, no_score);
  std::fill_n(total_.begin(), panels() * panel_rows, 0);
}

void OnlineSoftmax::attend(const std::function<void()>& walk, PartialRows& result, int first) {
  start(false);
  walk();
  // A weight of 0 does not stop NaN or infinity in a value. That shows in the sums, so clean input pays for one look.
  const int sums = (by_row_ ? rows_ : panels() * panel_rows) * value_dim_;
  if (!std::isfinite(call_.math.dot(out_.get(), out_.get(), sums))) {
    start(true);
    walk();
  }
  for (int row = 0; row < rows_; ++row) {
    result.merge(first + row, top_[row], total_[row], out_.get() + start_of(row, value_dim_), element_step());
  }
}

void OnlineSoftmax::add(const Tokens& keys, TileMask mask) {
  const bool is_full = mask.function == nullptr;
  if (!is_full && !kept_.find(mask, {first_row_, rows_, by_row_}, keys)) return;
  for (TokenTile* tile : {&keys_, &values_}) {
    tile->load(at_.b, kv_head_, at_.kv_start, keys, is_full ? nullptr : kept_.by_any_panel.data());
  }
  if (is_full) return step(keys, 0, panels(), 0, keys.count, nullptr);

  // Each panel goes from the first key that it keeps to the last.
  for (int panel = 0; panel < panels(); ++panel) {
    const KeepBits* keep = kept_.by_panel[panel].data();
    int first = 0;
    int end = keys.count;
    while (first < end && keep[first] == 0) ++first;
    while (first < end && keep[end - 1] == 0) --end;
    if (first < end) step(keys, panel, 1, first, end, keep + first);
  }
}

/// One step of online softmax, for some panels and some of the tile's keys.
void OnlineSoftmax::step(const Tokens& keys, int first_panel, int panels, int first, int end, const KeepBits* keep) {
  const Math& math = call_.math;
  const int count = end - first;
  // Alone and without a score, a row is given no value that it masks, so it needs no care.
  if (by_row_ && rows_ == 1 && call_.code.score == nullptr && !call_.kernel_key.dropout) {
    return math.attend_row(keys_.vectors(first, count), values_.vectors(first, count), queries_.get(), keep,
                           top_.data(), total_.data(), out_.get());
  }
  const int first_row = first_panel * panel_rows;
  (by_row_ ? math.by_row : math.by_panel)
      .score(keys_.vectors(first, count), queries_.get() + first_row * head_dim_, by_row_ ? rows_ : panels,
             scores_.get());
  for (int panel = 0; panel < panels; ++panel) {
    float* scores = scores_.get() + panel * panel_scores;
    const int row = first_row + panel * panel_rows;
    if (call_.code.score != nullptr) {
      keys.for_each_run(first, end, [&](std::int64_t key, int place, int length) {
        call_.code.score(score_frame_.data(), first_row_ + row, key, length, scores + place * panel_rows);
      });
    }
    if (is_careful_) note_reached(panel, scores, keep, count);
    math.softmax(scores, keep, count, &top_[row], &total_[row], &rescale_[row]);
    apply_dropout(call_, at_, first_row_ + row, keys, first, end, scores);
  }
  const Vectors values = values_.vectors(first, count);
  is_careful_ ? gather_carefully(values, first_panel, panels) : gather(values, first_panel, panels);
}

void OnlineSoftmax::gather(Vectors values, int first_panel, int panels) {
  const int first_row = first_panel * panel_rows;
  (by_row_ ? call_.math.by_row : call_.math.by_panel)
      .gather(values, scores_.get(), &rescale_[first_row], by_row_ ? rows_ : panels,
              out_.get() + first_row * value_dim_);
}

/// A score of -inf masks a pair too.
void OnlineSoftmax::note_reached(int panel, const float* scores, const KeepBits* keep, int count) {
  for (int key = 0; key < count; ++key) {
    unsigned scored = 0;
    for (int lane = 0; lane < panel_rows; ++lane)
      scored |= (scores[key * panel_rows + lane] != no_score ? 1U : 0U) << lane;
    reached_[panel][key] = static_cast<KeepBits>(keep != nullptr ? scored & keep[key] : scored);
  }
}

/// Values that are not finite stay out of the product, and are added only to the rows that they reach. The other rows
/// get the bits that they would have had.
void OnlineSoftmax::gather_carefully(Vectors values, int first_panel, int panels) {
  std::array<const float*, tile_columns> finite{};
  for (int key = 0; key < values.count; ++key) {
    const float* value = values.each[key];
    const bool is_finite = std::all_of(value, value + value_dim_, [](float x) { return std::isfinite(x); });
    finite[key] = is_finite ? value : values_.zeros();
  }
  gather({finite.data(), values.count, value_dim_}, first_panel, panels);

  const int first_row = first_panel * panel_rows;
  for (int key = 0; key < values.count; ++key) {
    if (finite[key] == values.each[key]) continue;
    for (int row = 0; row < std::min(panels * panel_rows, rows_ - first_row); ++row) {
      if ((reached_[row / panel_rows][key] >> row % panel_rows & 1) == 0) continue;
      const float weight = scores_.get()[start_in_panels(row, tile_columns) + key * panel_rows];
      float* sums = out_.get() + start_of(first_row + row, value_dim_);
      for (int d = 0; d < value_dim_; ++d) sums[d * element_step()] += weight * values.each[key][d];
    }
  }
}

}  // namespace maskl::cpu
