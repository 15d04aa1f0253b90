#include "backends/cpu/online_softmax.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>

#include "core/floats.hpp"

namespace maskl::cpu {
namespace {

constexpr float no_score = -std::numeric_limits<float>::infinity();

}  // namespace

void PartialRows::clear(int rows, int dim) {
  rows_ = rows;
  dim_ = dim;
  std::fill_n(top_.begin(), rows, no_score);
  std::fill_n(total_.begin(), rows, 0);
  sums_.resize(static_cast<std::size_t>(rows + 1) * dim);
  std::fill_n(sums_.begin() + rows * dim, dim, 0);
}

void PartialRows::merge(int row, float top, float total, const float* sums) {
  if (total == 0) return;
  float* const own = sums_.data() + row * dim_;
  if (total_[row] == 0) {
    top_[row] = top;
    total_[row] = total;
    std::copy_n(sums, dim_, own);
    return;
  }
  const float new_top = std::max(top_[row], top);
  const float own_factor = std::exp(top_[row] - new_top);
  const float factor = std::exp(top - new_top);
  top_[row] = new_top;
  total_[row] = total_[row] * own_factor + total * factor;
  for (int d = 0; d < dim_; ++d) own[d] = own[d] * own_factor + sums[d] * factor;
}

void PartialRows::merge(const PartialRows& other) {
  for (int row = 0; row < rows_; ++row) merge(row, other.top(row), other.total(row), other.sums(row));
}

OnlineSoftmax::OnlineSoftmax(const Pass& call)
    : call_(call),
      head_dim_(call.kernel_key.head_dim),
      value_dim_(call.kernel_key.value_dim),
      query_reader_(call.math, call.operands.q, call.kernel_key.q_dtype, head_dim_ - call.operands.tail_dim),
      tail_reader_(call.math, call.operands.q_tail, call.kernel_key.q_dtype, call.operands.tail_dim),
      key_reader_(call.math, call.operands.k, call.kernel_key.kv_dtype, head_dim_, call.operands.pages),
      value_reader_(call.math, call.operands.v, call.kernel_key.kv_dtype, value_dim_, call.operands.pages),
      queries_(static_cast<std::size_t>(tile_rows) * head_dim_),
      scores_(std::size_t{tile_panels} * panel_scores),
      out_(static_cast<std::size_t>(tile_rows) * value_dim_),
      out_rows_(static_cast<std::size_t>(panel_rows) * value_dim_) {}

const ir::Point& OnlineSoftmax::point_at(std::int64_t b, std::int64_t h) {
  at_ = call_.plan.tables().point_frame_at(mask_frame_, b, h);
  if (call_.code.score != nullptr) call_.score_tables.point_frame_at(score_frame_, b, h);
  kv_head_ = h / (call_.batch.heads / call_.batch.kv_heads);
  return at_;
}

void OnlineSoftmax::load_queries(const Queries& queries) {
  group_ = queries;
  const runtime::Operands& operands = call_.operands;
  scale_ = operands.scale * runtime::value_of(operands.q_scale, at_.b, kv_head_) *
           runtime::value_of(operands.k_scale, at_.b, kv_head_);
  const Tokens tokens = Tokens::in_order(queries.first, queries.count);
  StoredRows stored;
  const auto load = [&](TokenReader& reader, int first_element) {
    reader.find(at_.b, at_.h, at_.q_start, tokens, nullptr, stored);
    lay_out(call_.math, queries.method, reader.read(stored, queries.method), first_element, head_dim_, queries_.get());
  };
  load(query_reader_, 0);
  if (operands.q_tail.data != nullptr) load(tail_reader_, head_dim_ - operands.tail_dim);
}

void OnlineSoftmax::walk_tiles(const std::function<void()>& walk, bool is_careful) {
  is_careful_ = is_careful;
  std::fill_n(out_.get(), sum_count(), 0);
  std::fill_n(top_.begin(), group_.panels() * panel_rows, no_score);
  std::fill_n(total_.begin(), group_.panels() * panel_rows, 0);
  walk();
  take_waiting_tile(after_tiles_);
}

void OnlineSoftmax::attend(const std::function<void()>& walk, PartialRows& result, int first) {
  walk_tiles(walk, false);
  // A weight of 0 does not stop NaN or infinity in a value. That shows in the sums, so clean input pays for one look.
  if (!std::isfinite(call_.math.dot(out_.get(), out_.get(), sum_count()))) walk_tiles(walk, true);
  for (int row = 0; row < group_.count; ++row) {
    const int lane = row % panel_rows;
    const float* const own = out_.get() + row * value_dim_;
    if (!group_.by_row() && lane == 0) call_.math.from_panel(own, value_dim_, out_rows_.get());
    result.merge(first + row, top_[row], total_[row], group_.by_row() ? own : out_rows_.get() + lane * value_dim_);
  }
}

void OnlineSoftmax::add(const Tokens& keys, const KeptPairs* kept) {
  if (kept != nullptr && kept->is_empty()) return;
  Tile& tile = tiles_[waiting_ == tiles_.data() ? 1 : 0];
  tile.is_full = kept == nullptr;
  if (kept != nullptr) tile.kept = *kept;
  tile.tokens = keys;
  const KeepBits* const wanted = tile.is_full ? nullptr : tile.kept.by_any_panel.data();
  key_reader_.find(at_.b, kv_head_, at_.kv_start, keys, wanted, tile.keys);
  value_reader_.find(at_.b, kv_head_, at_.kv_start, keys, wanted, tile.values);
  take_waiting_tile({&tile.keys, &tile.values});
  waiting_ = &tile;
}

void OnlineSoftmax::take_waiting_tile(Prefetcher::Upcoming upcoming) {
  prefetcher_.start(upcoming);
  const Tile* const tile = std::exchange(waiting_, nullptr);
  if (tile == nullptr) return;
  Keys keys{tile->tokens, key_reader_.read(tile->keys, group_.method), value_reader_.read(tile->values, group_.method),
            nullptr};
  if (tile->is_full) return step(keys, 0, group_.panels());
  for (int panel = 0; panel < group_.panels(); ++panel) {
    keys.keep = tile->kept.by_panel[panel].data();
    take_kept(keys, panel);
  }
}

/// A panel takes only the keys that one of its rows keeps.
void OnlineSoftmax::take_kept(const Keys& all, int panel) {
  std::uint64_t left = call_.math.places_of_kept(all.keep);
  if (left == ~std::uint64_t{0}) return step(all, panel, 1);
  if (left == 0) return;
  Tokens tokens;
  std::array<const void*, tile_columns> keys, values;
  std::array<KeepBits, tile_columns> keep;
  int count = 0;
  for (; left != 0; left &= left - 1, ++count) {
    const int key = std::countr_zero(left);
    tokens.each[count] = all.tokens.each[key];
    keys[count] = all.keys.each[key];
    values[count] = all.values.each[key];
    keep[count] = all.keep[key];
  }
  tokens.count = count;
  step({tokens, {keys.data(), count, all.keys.dim}, {values.data(), count, all.values.dim}, keep.data()}, panel, 1);
}

/// One step of online softmax, for some panels.
void OnlineSoftmax::step(const Keys& keys, int first_panel, int panels) {
  const Math& math = call_.math;
  const int count = keys.tokens.count;
  // Alone and without a score, a row is given no value that it masks, so it needs no care.
  if (group_.by_row() && group_.count == 1 && call_.code.score == nullptr && !call_.kernel_key.dropout)
    return math.attend_row(keys.keys, keys.values, queries_.get(), scale_, top_.data(), total_.data(), out_.get());
  const int first_row = first_panel * panel_rows;
  const int rows_ahead = (count + 1) / 2;
  prefetcher_.fetch(rows_ahead);
  group_.products(math).score(keys.keys, queries_.get() + first_row * keys.keys.dim, scale_,
                              group_.by_row() ? group_.count : panels, scores_.get());
  for (int panel = 0; panel < panels; ++panel) {
    float* scores = scores_.get() + panel * panel_scores;
    const int row = first_row + panel * panel_rows;
    if (call_.code.score != nullptr) {
      keys.tokens.for_each_run([&](std::int64_t key, int place, int length) {
        call_.code.score(score_frame_.data(), group_.first + row, key, length, scores + place * panel_rows);
      });
    }
    if (is_careful_) note_reached(panel, scores, keys.keep, count);
    prefetcher_.fetch(rows_ahead);
    math.softmax(scores, keys.keep, count, &top_[row], &total_[row], &rescale_[row]);
    apply_dropout(call_, at_, group_.first + row, keys.tokens, scores);
  }
  prefetcher_.fetch(rows_ahead);
  is_careful_ ? gather_carefully(keys.values, first_panel, panels) : gather(keys.values, first_panel, panels);
}

void OnlineSoftmax::gather(Vectors values, int first_panel, int panels) {
  const int first_row = first_panel * panel_rows;
  group_.products(call_.math)
      .gather(values, scores_.get(), &rescale_[first_row], group_.by_row() ? group_.count : panels,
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
  const DType dtype = group_.method == Method::by_pairs ? DType::bf16 : DType::f32;
  const auto element = [&](int key, int d) { return load_float(values.each[key], dtype, d); };
  std::array<const void*, tile_columns> finite{};
  for (int key = 0; key < values.count; ++key) {
    int d = 0;
    while (d < value_dim_ && std::isfinite(element(key, d))) ++d;
    finite[key] = d == value_dim_ ? values.each[key] : value_reader_.zeros();
  }
  gather({finite.data(), values.count, values.dim}, first_panel, panels);

  const int first_row = first_panel * panel_rows;
  const int step = group_.by_row() ? 1 : panel_rows;
  for (int key = 0; key < values.count; ++key) {
    if (finite[key] == values.each[key]) continue;
    for (int row = 0; row < std::min(panels * panel_rows, group_.count - first_row); ++row) {
      if ((reached_[row / panel_rows][key] >> row % panel_rows & 1) == 0) continue;
      const float weight = scores_.get()[start_in_panels(row, tile_columns) + key * panel_rows];
      float* sums = out_.get() + (group_.by_row() ? row * value_dim_ : start_in_panels(first_row + row, value_dim_));
      for (int d = 0; d < value_dim_; ++d) sums[d * step] += weight * element(key, d);
    }
  }
}

}  // namespace maskl::cpu
