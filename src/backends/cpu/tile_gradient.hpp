// The gradients of one tile's scores, from which both of backward's sweeps take their sums.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "backends/cpu/corrections.hpp"
#include "backends/cpu/parameter_sums.hpp"
#include "backends/cpu/token_reader.hpp"

namespace maskl::cpu {

/// One thread's state.
class TileGradient {
 public:
  TileGradient(const Pass& call, const runtime::GradientOperands& gradients, const ParameterSums& sums,
               const Corrections& corrections);

  /// Returns the first pair of the sequence and head.
  const ir::Point& point_at(std::int64_t b, std::int64_t h);
  /// For a tile of the plan.
  TileMask mask_of(Block block) const { return {block == Block::full ? nullptr : call_.plan.mask(), &mask_frame_}; }
  void load_queries(const Queries& group);

  /// Fills weights(), as dropout leaves them, and d_scores(), the gradients of the scaled logits. With a share, it adds
  /// to the parameters' sums. False if no pair is kept, and then it fills nothing.
  bool differentiate(const Tokens& keys, TileMask mask, std::optional<std::int64_t> share = {});
  /// Adds each row's weights, before dropout.
  void add_weights(const Tokens& keys, TileMask mask, double* totals);

  /// The share of the rows in the gradient of their sink, a score whose value is 0.
  double sink_gradient(double sink) const;

  int rows() const { return group_.count; }
  bool is_kept(int key) const { return kept_.by_any_panel[key] != 0; }
  /// With queries across lanes.
  const float* d_scores() const { return d_scores_.get(); }
  /// With keys across lanes. Each lasts until the next call of either.
  const float* transposed_weights() const { return transposed(weights_); }
  const float* transposed_d_scores() const { return transposed(d_scores_); }

  /// Widened when asked for, since the sweep of columns needs them only for the scores.
  Vectors keys();
  Vectors queries() const { return queries_; }
  Vectors d_out() const { return d_out_; }

 private:
  static constexpr std::size_t tile_scores = std::size_t{tile_panels} * panel_scores;

  bool multiply(const Tokens& keys, TileMask mask);
  void weigh(const Tokens& keys, int panel);
  const float* transposed(const Buffer& tile) const;

  const Pass& call_;
  const runtime::GradientOperands& gradients_;
  const ParameterSums& sums_;
  const Corrections& corrections_;
  const DType dtype_ = call_.kernel_key.dtype;
  const int head_dim_ = call_.kernel_key.head_dim;
  const int value_dim_ = call_.kernel_key.value_dim;

  ir::Point at_;
  Frame mask_frame_;
  Frame score_frame_;
  Queries group_;
  const float* factors_ = nullptr;

  TokenReader q_reader_{call_.math, call_.operands.q, dtype_, head_dim_};
  TokenReader k_reader_{call_.math, call_.operands.k, dtype_, head_dim_};
  TokenReader v_reader_{call_.math, call_.operands.v, dtype_, value_dim_};
  TokenReader out_reader_{call_.math, call_.operands.out, dtype_, value_dim_};
  TokenReader d_out_reader_{call_.math, gradients_.d_out, dtype_, value_dim_};
  StoredRows stored_queries_, stored_d_out_, stored_keys_, stored_values_;
  Vectors queries_{}, d_out_{}, keys_{};
  Buffer laid_out_q_{static_cast<std::size_t>(tile_rows) * head_dim_};
  Buffer laid_out_d_out_{static_cast<std::size_t>(tile_rows) * value_dim_};
  std::array<float, tile_rows> lse_{};
  /// The weighted mean of a row's weights' gradients, less what arrives through its LSE.
  std::array<float, tile_rows> baselines_{};

  KeptPairs kept_;
  Buffer weights_{tile_scores};
  Buffer d_scores_{tile_scores};
  Buffer transposed_{tile_scores};
  Buffer slopes_{panel_scores};
  std::vector<ReadSlopes> read_slopes_;
  std::vector<ReadSlopes> run_slopes_;
};

}  // namespace maskl::cpu
