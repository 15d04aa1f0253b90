#include "backends/cpu/forward.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "backends/cpu/cores.hpp"
#include "backends/cpu/lists.hpp"
#include "backends/cpu/online_softmax.hpp"
#include "backends/cpu/threads.hpp"
#include "core/floats.hpp"

namespace maskl::cpu {
namespace {

constexpr std::int64_t span_tiles = 32;
/// With fewer rows of tiles than this for each thread, keys are split.
constexpr std::int64_t rows_per_thread = 4;

/// Calls visit(first column) for each span in which the item has a tile.
template <class Visit>
void for_each_span(const Pass& call, const Item& item, Visit visit) {
  const abi::Extent keys = abi::sequence_of(call.batch, static_cast<abi::i32>(item.row.b)).kv;
  const std::int64_t end = runtime::ceil_div(keys.len, tile_columns);
  for (std::int64_t first = 0; (first = call.plan.next_tile(item.row, item.h, first, end)) < end; first += span_tiles) {
    first -= first % span_tiles;
    visit(first);
  }
}

/// Null sums are zeros. With its dtype known, the loop is vectorised.
template <DType dtype>
[[gnu::flatten]] void store_scaled(const float* sums, float factor, int dim, const runtime::Rows& out,
                                   std::int64_t first) {
  void* const data = out.data;
  const std::int64_t stride = out.dim_stride;
  for (int d = 0; d < dim; ++d) store_float(data, dtype, first + d * stride, sums != nullptr ? sums[d] * factor : 0);
}

void write_rows(const Pass& call, const Item& item, PartialRows& result) {
  const runtime::Operands& operands = call.operands;
  const ir::Point at = runtime::first_point(call.batch, item.row.b, item.h);
  const float value_scale =
      runtime::value_of(operands.v_scale, at.b, item.h / (call.batch.heads / call.batch.kv_heads));
  const float sink = runtime::value_of(operands.sinks, item.h);
  const bool has_sink = sink != -std::numeric_limits<float>::infinity();
  const DType dtype = call.kernel_key.dtype;
  const auto store = dtype == DType::f32 ? store_scaled<DType::f32>
                                         : (dtype == DType::f16 ? store_scaled<DType::f16> : store_scaled<DType::bf16>);
  for (int row = 0; row < tokens_in_tile(item.row.row, at.q_len); ++row) {
    // A sink is one more score, whose value is 0.
    constexpr float zero = 0;
    if (has_sink) result.merge(row, sink, 1, &zero, 0);
    const std::int64_t token = at.q_start + item.row.row * tile_rows + row;
    const std::optional<std::int64_t> index = find_row(operands.out, at.b, at.h, token);
    if (!index) continue;
    const float total = result.total(row);
    const float factor = value_scale / total;
    store(total == 0 ? nullptr : result.sums(row), factor, call.kernel_key.value_dim, operands.out, *index);
    if (operands.lse.data == nullptr) continue;
    store_float(operands.lse.data, DType::f32, find_row(operands.lse, at.b, at.h, token).value(),
                result.top(row) + std::log(total));
  }
}

/// One thread's state.
class Worker {
 public:
  explicit Worker(const Pass& call) : call_(call), softmax_(call) {
    if (call.lists != nullptr) lists_.emplace(call);
  }

  /// Also clears `result` for the item's rows.
  void start(const Item& item, PartialRows& result) {
    item_ = item;
    at_ = softmax_.point_at(item.row.b, item.h);
    has_queries_ = false;
    result.clear(tokens_in_tile(item.row.row, at_.q_len), call_.kernel_key.value_dim);
  }

  void add_span(std::int64_t first, PartialRows& result) {
    if (!std::exchange(has_queries_, true)) softmax_.load_queries(Queries::of(call_, item_.row.row, at_.q_len));
    const std::int64_t end = std::min(first + span_tiles, runtime::ceil_div(at_.kv_len, tile_columns));
    const auto add_tile = [&](std::int64_t column, Block block) {
      softmax_.add(Tokens::of_tile(column, at_.kv_len), softmax_.mask_of(block));
    };
    softmax_.attend([&] { call_.plan.for_each_tile(item_.row, item_.h, first, end, add_tile); }, result);
  }

  /// After the spans: adds the listed keys, and writes the item's rows.
  void finish(PartialRows& result) {
    if (lists_) add_listed(*lists_, result);
    write_rows(call_, item_, result);
  }

 private:
  void add_listed(ListReader& lists, PartialRows& result) {
    const std::function<void()> walk = [&] {
      lists.for_each_tile([&](const Tokens& keys, TileMask mask) { softmax_.add(keys, mask); });
    };
    lists.for_each_group(item_, [&](const Queries& group) {
      softmax_.load_queries(group);
      softmax_.attend(walk, result, static_cast<int>(group.first % tile_rows));
    });
  }

  const Pass& call_;
  OnlineSoftmax softmax_;
  std::optional<ListReader> lists_;
  Item item_{};
  ir::Point at_;
  bool has_queries_ = false;
};

/// Neighbouring items share keys and values. Later rows go first, because under most masks they are the longest.
class Items {
 public:
  explicit Items(const abi::Batch& batch)
      : rows_(tile_rows_of(batch, batch.sequences, tile_rows)),
        heads_(batch.heads),
        group_(batch.heads / batch.kv_heads) {
    std::ranges::reverse(rows_);
  }

  std::int64_t count() const { return std::ssize(rows_) * heads_; }
  Item operator[](std::int64_t index) const {
    const std::int64_t kv_head = index / group_ / std::ssize(rows_);
    return {rows_[index / group_ % std::ssize(rows_)], kv_head * group_ + index % group_};
  }

 private:
  std::vector<TileRow> rows_;
  std::int64_t heads_;
  std::int64_t group_;
};

void attend_by_items(const Pass& call, const Items& items, int threads) {
  share_tasks(items.count(), threads, [&](Tasks& tasks) {
    Worker worker(call);
    PartialRows result;
    while (const std::optional<std::int64_t> task = tasks.next()) {
      const Item item = items[*task];
      worker.start(item, result);
      for_each_span(call, item, [&](std::int64_t first) { worker.add_span(first, result); });
      worker.finish(result);
    }
  });
}

struct Span {
  std::int64_t item;
  std::int64_t first;
  PartialRows result{};
};

void attend_by_spans(const Pass& call, const Items& items, std::vector<Span>& spans, int threads) {
  share_tasks(std::ssize(spans), threads, [&](Tasks& tasks) {
    Worker worker(call);
    while (const std::optional<std::int64_t> task = tasks.next()) {
      Span& span = spans[*task];
      worker.start(items[span.item], span.result);
      worker.add_span(span.first, span.result);
    }
  });
  share_tasks(items.count(), threads, [&](Tasks& tasks) {
    Worker worker(call);
    PartialRows result;
    while (const std::optional<std::int64_t> task = tasks.next()) {
      worker.start(items[*task], result);
      auto span = std::ranges::lower_bound(spans, *task, {}, &Span::item);
      for (; span != spans.end() && span->item == *task; ++span) result.merge(span->result);
      worker.finish(result);
    }
  });
}

}  // namespace

void run_forward(const Pass& call, int threads) {
  if (threads == 0) threads = default_threads();
  const Items items(call.batch);
  std::vector<Span> spans;
  if (threads > 1 && items.count() < rows_per_thread * threads) {
    for (std::int64_t item = 0; item < items.count(); ++item) {
      for_each_span(call, items[item], [&](std::int64_t first) { spans.push_back({item, first}); });
    }
  }
  if (std::ssize(spans) > items.count()) return attend_by_spans(call, items, spans, threads);
  attend_by_items(call, items, threads);
}

}  // namespace maskl::cpu
