#include "backends/cpu/forward.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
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

/// A thread takes at most so many neighbouring items at a time, and leaves each thread this many turns.
constexpr std::int64_t most_items_in_a_turn = 32, fewest_turns = 64;

/// The columns of a row of tiles that are summed together.
struct Span {
  std::int64_t first = 0;
  std::int64_t end = 0;
};

/// Calls visit(span) for each span_tiles of the item's tiles. Which those are depends on a row's company, so with
/// batch_invariant the cuts are at fixed columns.
template <class Visit>
void for_each_span(const Pass& call, const Item& item, Visit visit) {
  const abi::Extent keys = abi::sequence_of(call.batch, static_cast<abi::i32>(item.row.b)).kv;
  Span span;
  std::int64_t tiles = 0;
  call.plan.for_each_tile(
      item.row, item.h, 0, runtime::ceil_div(keys.len, tile_columns), [&](std::int64_t column, Block) {
        const bool is_cut = call.batch_invariant ? column / span_tiles != span.first / span_tiles : tiles == span_tiles;
        if (is_cut && std::exchange(tiles, 0) > 0) visit(span);
        span = {tiles++ == 0 ? column : span.first, column + 1};
      });
  if (tiles > 0) visit(span);
}

/// A partial tile of the last span, whose pairs the next head need not find again.
struct KnownTile {
  using Place = std::array<std::int64_t, 3>;  ///< Its plane, row and column.

  Place place{-1};
  KeptPairs kept;
};

/// One thread's state.
class Worker {
 public:
  explicit Worker(const Pass& call)
      : call_(call),
        softmax_(call),
        out_(call, call.operands.out, call.kernel_key.value_dim),
        queries_(call.math, call.operands.q, call.kernel_key.q_dtype,
                 call.kernel_key.head_dim - call.operands.tail_dim) {
    if (call.lists != nullptr) lists_.emplace(call);
  }

  /// Also clears `result` for the item's rows. `next` is the item that will follow, if that is known.
  void start(const Item& item, PartialRows& result, std::optional<Item> next = {}) {
    item_ = item;
    at_ = softmax_.point_at(item.row.b, item.h);
    has_queries_ = false;
    const Tokens rows = Tokens::of_tile(item.row.row, at_.q_len);
    result.clear(rows.count, call_.kernel_key.value_dim);
    out_.find(at_.b, at_.h, at_.q_start, rows);
    if (next) {
      const abi::Extent queries = abi::sequence_of(call_.batch, static_cast<abi::i32>(next->row.b)).q;
      queries_.find(next->row.b, next->h, queries.start, Tokens::of_tile(next->row.row, queries.len), nullptr, nullptr,
                    next_queries_);
    }
    softmax_.expect({&out_.found(), next ? &next_queries_ : nullptr});
  }

  void add_span(Span span, PartialRows& result) {
    const Queries queries = Queries::of(call_, item_.row.row, at_.q_len);
    if (!std::exchange(has_queries_, true)) softmax_.load_queries(queries);
    const std::int64_t plane = call_.plan.planes().index_of(at_.b, at_.h);
    const auto walk = [&] {
      auto known = known_.begin();
      call_.plan.for_each_tile(item_.row, item_.h, span.first, span.end, [&](std::int64_t column, Block block) {
        const Tokens keys = Tokens::of_tile(column, at_.kv_len);
        if (block == Block::full) return softmax_.add(keys, nullptr);
        const KnownTile::Place place{plane, item_.row.row, column};
        if (std::exchange(known->place, place) != place) known->kept.find(softmax_.mask_of(block), queries, keys);
        softmax_.add(keys, &known++->kept);
      });
    };
    softmax_.attend(std::cref(walk), result);
  }

  /// After the spans: adds the listed keys, and writes the item's rows.
  void finish(PartialRows& result) {
    softmax_.expect({});
    if (lists_) add_listed(*lists_, result);
    write_rows(result);
  }

 private:
  void add_listed(ListReader& lists, PartialRows& result) {
    KeptPairs kept;
    lists.for_each_group(item_, [&](const Queries& group) {
      const auto walk = [&] {
        lists.for_each_tile([&](const Tokens& keys, TileMask mask) {
          if (mask.function != nullptr) kept.find(mask, group, keys);
          softmax_.add(keys, mask.function != nullptr ? &kept : nullptr);
        });
      };
      softmax_.load_queries(group);
      softmax_.attend(std::cref(walk), result, static_cast<int>(group.first % tile_rows));
    });
  }

  void write_rows(PartialRows& result) const {
    const runtime::Operands& operands = call_.operands;
    const float value_scale =
        runtime::value_of(operands.v_scale, at_.b, at_.h / (call_.batch.heads / call_.batch.kv_heads));
    const float sink = runtime::value_of(operands.sinks, at_.h);
    const bool has_sink = sink != -std::numeric_limits<float>::infinity();
    for (int row = 0; row < out_.found().count; ++row) {
      // A sink is one more score, whose value is 0.
      if (has_sink) result.merge(row, sink, 1, result.zeros());
      const float total = result.total(row);
      out_.write(row, total == 0 ? result.zeros() : result.sums(row), total == 0 ? 0 : value_scale / total);
      if (operands.lse.data == nullptr) continue;
      const std::int64_t token = at_.q_start + item_.row.row * tile_rows + row;
      if (const std::optional<std::int64_t> index = find_row(operands.lse, at_.b, at_.h, token))
        store_float(operands.lse.data, DType::f32, *index, result.top(row) + std::log(total));
    }
  }

  const Pass& call_;
  OnlineSoftmax softmax_;
  RowWriter out_;
  RowFinder queries_;
  StoredRows next_queries_;
  std::array<KnownTile, span_tiles> known_;
  std::optional<ListReader> lists_;
  Item item_{};
  ir::Point at_;
  bool has_queries_ = false;
};

/// Neighbouring items share keys and values. Later rows go first, because under most masks they are the longest.
class Items {
 public:
  explicit Items(const Pass& call)
      : rows_(tile_rows_of(call.batch, call.batch.sequences, tile_rows)),
        heads_(call.batch.heads),
        group_(takes_heads_together(call) ? heads_ : heads_ / call.batch.kv_heads) {
    std::ranges::reverse(rows_);
  }

  std::int64_t count() const { return std::ssize(rows_) * heads_; }
  Item operator[](std::int64_t index) const {
    const std::int64_t first_head = index / group_ / std::ssize(rows_) * group_;
    return {rows_[index / group_ % std::ssize(rows_)], first_head + index % group_};
  }

 private:
  /// Reordered tokens lie on many pages of memory, which their heads share if they lie side by side. In short rows that
  /// counts for more than keeping one head's keys in the cache.
  bool takes_heads_together(const Pass& call) const {
    const runtime::Rows& keys = call.operands.k;
    if (rows_.empty() || keys.order == nullptr || std::abs(keys.head_stride) >= std::abs(keys.row_stride)) return false;
    int spans = 0;
    for_each_span(call, {rows_[rows_.size() / 2], 0}, [&](Span) { ++spans; });
    return spans <= 1;
  }

  std::vector<TileRow> rows_;
  std::int64_t heads_;
  std::int64_t group_;
};

void attend_by_items(const Pass& call, const Items& items, int threads) {
  // Where lengths differ, one turn might hold most of the work.
  const std::int64_t most = abi::is_uniform(call.batch.kv) ? most_items_in_a_turn : 1;
  const std::int64_t turn = std::clamp<std::int64_t>(items.count() / (fewest_turns * threads), 1, most);
  share_tasks(runtime::ceil_div(items.count(), turn), threads, [&](Tasks& tasks) {
    Worker worker(call);
    PartialRows result;
    while (const std::optional<std::int64_t> task = tasks.next()) {
      const std::int64_t end = std::min((*task + 1) * turn, items.count());
      for (std::int64_t index = *task * turn; index < end; ++index) {
        const Item item = items[index];
        worker.start(item, result, index + 1 < end ? std::optional(items[index + 1]) : std::nullopt);
        for_each_span(call, item, [&](Span span) { worker.add_span(span, result); });
        worker.finish(result);
      }
    }
  });
}

/// One span of one item, as a task of its own.
struct Part {
  std::int64_t item;
  Span span;
  PartialRows result{};
};

void attend_by_spans(const Pass& call, const Items& items, std::vector<Part>& parts, int threads) {
  share_tasks(std::ssize(parts), threads, [&](Tasks& tasks) {
    Worker worker(call);
    while (const std::optional<std::int64_t> task = tasks.next()) {
      Part& part = parts[*task];
      worker.start(items[part.item], part.result);
      worker.add_span(part.span, part.result);
    }
  });
  share_tasks(items.count(), threads, [&](Tasks& tasks) {
    Worker worker(call);
    PartialRows result;
    while (const std::optional<std::int64_t> task = tasks.next()) {
      worker.start(items[*task], result);
      auto part = std::ranges::lower_bound(parts, *task, {}, &Part::item);
      for (; part != parts.end() && part->item == *task; ++part) result.merge(part->result);
      worker.finish(result);
    }
  });
}

}  // namespace

void run_forward(const Pass& call, int threads) {
  if (threads == 0) threads = default_threads();
  const Items items(call);
  std::vector<Part> parts;
  if (threads > 1 && items.count() < rows_per_thread * threads) {
    for (std::int64_t item = 0; item < items.count(); ++item) {
      for_each_span(call, items[item], [&](Span span) { parts.push_back({item, span}); });
    }
  }
  if (std::ssize(parts) > items.count()) return attend_by_spans(call, items, parts, threads);
  attend_by_items(call, items, threads);
}

}  // namespace maskl::cpu
