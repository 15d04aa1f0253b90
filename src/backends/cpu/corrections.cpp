#include "backends/cpu/corrections.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace maskl::cpu {
namespace {

/// Below 64, rounding an LSE to f32 moves no weight by more than 2e-6 of itself.
bool is_coarse(float lse) { return std::isfinite(lse) && std::abs(lse) >= 64; }

}  // namespace

Corrections::Corrections(const Pass& call) : call_(call) {
  for (abi::i32 b = 0; b < call.batch.sequences; ++b) {
    first_rows_.push_back(first_rows_.back() + runtime::ceil_div(abi::sequence_of(call.batch, b).q.len, tile_rows));
  }
  factors_.resize(static_cast<std::size_t>(first_rows_.back() * call.batch.heads));
}

void Corrections::find(const Item& item, const std::function<void(double*)>& add_weights) {
  const ir::Point at = runtime::first_point(call_.batch, item.row.b, item.h);
  const runtime::Rows& rows = call_.operands.lse;
  const std::int64_t first_token = at.q_start + item.row.row * tile_rows;
  std::array<float, tile_rows> lse{};
  for (int i = 0; i < tokens_in_tile(item.row.row, at.q_len); ++i) {
    lse[i] = float_in(rows, at.b, at.h, first_token + i);
  }
  if (std::ranges::none_of(lse, is_coarse)) return;

  std::array<double, tile_rows> totals{};
  add_weights(totals.data());
  const double sink = runtime::value_of(call_.operands.sinks, item.h);
  auto factors = std::make_unique<Factors>();
  for (int i = 0; i < tile_rows; ++i) {
    const double total = totals[i] + std::exp(sink - lse[i]);
    // A total that rounding cannot explain means that the LSE also covers keys of another call.
    const bool is_rounding = std::abs(std::log(total)) <= std::abs(lse[i]) * std::numeric_limits<float>::epsilon();
    (*factors)[i] = is_coarse(lse[i]) && is_rounding ? static_cast<float>(1 / total) : 1;
  }
  factors_[index_of(item)] = std::move(factors);
}

const float* Corrections::of(std::int64_t b, std::int64_t h, const Queries& queries) const {
  const std::unique_ptr<Factors>& factors = factors_[index_of({{b, queries.first / tile_rows}, h})];
  return factors ? factors->data() + queries.first % tile_rows : nullptr;
}

}  // namespace maskl::cpu
