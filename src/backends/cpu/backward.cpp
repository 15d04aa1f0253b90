#include "backends/cpu/backward.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <memory>
#include <vector>

#include "backends/cpu/cores.hpp"
#include "backends/cpu/listed_gradients.hpp"
#include "backends/cpu/threads.hpp"
#include "core/floats.hpp"

namespace maskl::cpu {
namespace {

using runtime::GradientOperands;
using runtime::Rows;

/// Each share of the listed keys reads every list, so more would cost more than they gain.
constexpr std::int64_t most_key_shares = 16;

/// The running gradient of a tile of tokens, in panels.
class Sum {
 public:
  Sum(const Pass& call, const Rows& target, int dim, float scale)
      : call_(call),
        writer_(call, target, dim),
        dim_(dim),
        scale_(scale),
        panels_(static_cast<std::size_t>(tile_rows) * dim) {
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

  /// Sums that were made elsewhere, as [token][dim].
  void add(const float* rows) {
    for (int token = 0; token < tokens_; ++token) {
      float* sums = panels_.get() + start_in_panels(token, dim_);
      for (int d = 0; d < dim_; ++d) sums[d * panel_rows] += rows[token * dim_ + d];
    }
  }

  void write(std::int64_t b, std::int64_t head, std::int64_t start, std::int64_t first) {
    writer_.find(b, head, start, Tokens::in_order(first, tokens_));
    for (int token = 0; token < tokens_; ++token) {
      const int lane = token % panel_rows;
      if (lane == 0) call_.math.from_panel(panels_.get() + token * dim_, dim_, rows_.get());
      writer_.write(token, rows_.get() + lane * dim_, scale_);
    }
  }

 private:
  const Pass& call_;
  RowWriter writer_;
  int dim_;
  float scale_;
  int tokens_ = 0;
  Buffer panels_;
  Buffer rows_{static_cast<std::size_t>(panel_rows) * dim_};
  std::array<float, tile_rows> ones_{};
};

/// For each plane of the plan, the rows of each column.
using Columns = std::vector<std::vector<std::vector<Run>>>;

/// One thread's state.
class Sweeper {
 public:
  /// `listed_sums` is null without lists.
  Sweeper(const Pass& call, const GradientOperands& gradients, const ParameterSums& sums, Corrections& corrections,
          ListedKeySums* listed_sums)
      : call_(call),
        gradients_(gradients),
        corrections_(corrections),
        listed_sums_(listed_sums),
        tile_(call, gradients, sums, corrections) {
    if (call.lists != nullptr) listed_ = std::make_unique<ListedSweeper>(call, tile_);
  }

  void find_corrections(const Item& item) {
    corrections_.find(item, [&](double* totals) {
      load(item);
      for_each_tile(item, [&](const Tokens& keys, TileMask mask) { tile_.add_weights(keys, mask, totals); });
      if (listed_) listed_->add_weights(item, totals);
    });
  }

  void sweep_listed_keys(std::int64_t b, std::int64_t kv_head, KeyShare share) {
    listed_->sweep_keys(b, kv_head, share, *listed_sums_);
  }

  /// Writes dq for a row of tiles, and adds to a share of the parameters' sums.
  void sweep_row(const Item& item, std::int64_t share) {
    load(item);
    dq_.start(tile_.rows());
    for_each_tile(item, [&](const Tokens& keys, TileMask mask) {
      if (tile_.differentiate(keys, mask, share)) dq_.add(tile_.keys(), tile_.d_scores());
    });
    if (listed_) dq_.add(listed_->sweep_row(item, share));
    dq_.write(at_.b, at_.h, at_.q_start, item.row.row * tile_rows);
  }

  /// Writes dk and dv for a column of tiles, which every query head of the group adds to.
  void sweep_column(std::int64_t b, std::int64_t column, std::int64_t kv_head, const Columns& columns) {
    const abi::Extent extent = abi::sequence_of(call_.batch, static_cast<abi::i32>(b)).kv;
    const Tokens keys = Tokens::of_tile(column, extent.len);
    for (Sum* sum : {&dk_, &dv_}) sum->start(keys.count);
    const std::int64_t group = call_.batch.heads / call_.batch.kv_heads;
    for (std::int64_t h = kv_head * group; h < (kv_head + 1) * group; ++h) {
      for (const Run& run : columns[call_.plan.planes().index_of(b, h)][column]) {
        for (std::int64_t row = run.first; row < run.end; ++row) {
          load({{b, row}, h});
          if (!tile_.differentiate(keys, tile_.mask_of(run.block))) continue;
          dv_.add(tile_.d_out(), tile_.transposed_weights());
          dk_.add(tile_.queries(), tile_.transposed_d_scores());
        }
      }
    }
    if (listed_) {
      dk_.add(listed_sums_->dk(b, kv_head, column * tile_columns));
      dv_.add(listed_sums_->dv(b, kv_head, column * tile_columns));
    }
    for (Sum* sum : {&dk_, &dv_}) sum->write(b, kv_head, extent.start, column * tile_columns);
  }

  float sink_gradient(const std::vector<TileRow>& rows, std::int64_t h) {
    const double sink = runtime::value_of(call_.operands.sinks, h);
    if (sink == -std::numeric_limits<double>::infinity()) return 0;
    double total = 0;
    for (const TileRow row : rows) {
      load({row, h});
      total += tile_.sink_gradient(sink);
    }
    return static_cast<float>(total);
  }

 private:
  void load(const Item& item) {
    at_ = tile_.point_at(item.row.b, item.h);
    tile_.load_queries(Queries::of(call_, item.row.row, at_.q_len));
  }

  template <class Visit>
  void for_each_tile(const Item& item, Visit visit) const {
    call_.plan.for_each_tile(
        item.row, item.h, 0, runtime::ceil_div(at_.kv_len, tile_columns),
        [&](std::int64_t column, Block block) { visit(Tokens::of_tile(column, at_.kv_len), tile_.mask_of(block)); });
  }

  const Pass& call_;
  const GradientOperands& gradients_;
  Corrections& corrections_;
  ListedKeySums* listed_sums_;
  TileGradient tile_;
  std::unique_ptr<ListedSweeper> listed_;
  ir::Point at_;

  Sum dq_{call_, gradients_.dq, call_.kernel_key.head_dim, call_.operands.scale};
  Sum dk_{call_, gradients_.dk, call_.kernel_key.head_dim, call_.operands.scale};
  Sum dv_{call_, gradients_.dv, call_.kernel_key.value_dim, 1};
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
  return axis.starts == nullptr && axis.used == nullptr && axis.max_len >= rows.row_count;
}

void run_sweeps(const Pass& call, const GradientOperands& gradients, const ParameterSums& sums, int threads) {
  const abi::Batch& batch = call.batch;
  Corrections corrections(call);
  const auto listed_sums = call.lists != nullptr ? std::make_unique<ListedKeySums>(call) : nullptr;
  const auto sweep = [&](std::int64_t count, const std::function<void(Sweeper&, std::int64_t)>& work) {
    share_tasks(count, threads, [&](Tasks& tasks) {
      Sweeper sweeper(call, gradients, sums, corrections, listed_sums.get());
      while (const std::optional<std::int64_t> task = tasks.next()) work(sweeper, *task);
    });
  };

  // Under most masks the last rows and the first columns are the longest, so they go first.
  std::vector<TileRow> rows = tile_rows_of(batch, batch.sequences, tile_rows);
  std::ranges::reverse(rows);
  const std::int64_t row_count = std::ssize(rows) * batch.heads;
  const auto item_at = [&](std::int64_t index) {
    return Item{rows[index % std::ssize(rows)], index / std::ssize(rows)};
  };
  sweep(row_count, [&](Sweeper& sweeper, std::int64_t index) { sweeper.find_corrections(item_at(index)); });

  const std::int64_t shares = sums.reads() > 0 ? std::min(sums.shares(), row_count) : row_count;
  sweep(shares, [&](Sweeper& sweeper, std::int64_t share) {
    for (std::int64_t row = share; row < row_count; row += shares) sweeper.sweep_row(item_at(row), share);
  });

  if (listed_sums) {
    const std::int64_t key_heads = std::int64_t{batch.sequences} * batch.kv_heads;
    const std::int64_t wanted = runtime::ceil_div(threads == 0 ? default_threads() : threads, key_heads);
    const auto count =
        static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(std::min(wanted, most_key_shares))));
    sweep(key_heads * count, [&](Sweeper& sweeper, std::int64_t task) {
      sweeper.sweep_listed_keys(task / count / batch.kv_heads, task / count % batch.kv_heads, {task % count, count});
    });
  }

  const runtime::Planes& planes = call.plan.planes();
  Columns transposed(static_cast<std::size_t>(planes.count()));
  for_each_task(planes.count(), threads, [&](std::int64_t plane) {
    transposed[plane] = call.plan.transposed(planes[plane].first, planes[plane].second);
  });
  std::vector<std::pair<abi::i32, std::int64_t>> columns;
  for (abi::i32 b = 0; b < batch.sequences; ++b) {
    const std::int64_t count = runtime::ceil_div(abi::sequence_of(batch, b).kv.len, tile_columns);
    for (std::int64_t column = 0; column < count; ++column) columns.emplace_back(b, column);
  }
  sweep(std::ssize(columns) * batch.kv_heads, [&](Sweeper& sweeper, std::int64_t task) {
    const auto [b, column] = columns[task % std::ssize(columns)];
    sweeper.sweep_column(b, column, task / std::ssize(columns), transposed);
  });

  if (gradients.d_sinks == nullptr) return;
  sweep(batch.heads, [&](Sweeper& sweeper, std::int64_t h) { gradients.d_sinks[h] = sweeper.sink_gradient(rows, h); });
}

}  // namespace

void run_backward(const Pass& call, const GradientOperands& gradients, const ParameterSums& sums, int threads) {
  const abi::Batch& batch = call.batch;
  const runtime::KernelKey& kernel_key = call.kernel_key;
  const bool has_queries = runtime::has_queries(batch);
  if (!has_queries || !uses_every_row(batch.q, gradients.dq)) {
    fill_with_zeros(gradients.dq, batch.heads, kernel_key.head_dim, kernel_key.dtype, threads);
  }
  if (!has_queries || !uses_every_row(batch.kv, gradients.dk)) {
    fill_with_zeros(gradients.dk, batch.kv_heads, kernel_key.head_dim, kernel_key.dtype, threads);
    fill_with_zeros(gradients.dv, batch.kv_heads, kernel_key.value_dim, kernel_key.dtype, threads);
  }
  if (gradients.d_sinks != nullptr) std::fill_n(gradients.d_sinks, batch.heads, 0);
  if (has_queries) run_sweeps(call, gradients, sums, threads);
  sums.write(gradients);
}

}  // namespace maskl::cpu
