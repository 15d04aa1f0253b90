#include "backends/cpu/orderer.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "backends/cpu/math/math.hpp"
#include "backends/cpu/threads.hpp"
#include "core/out_of_memory.hpp"
#include "runtime/host.hpp"

namespace maskl::cpu {
namespace {

using abi::i32;
using Side = abi::OrderingArguments::Side;

/// Each token's label is found once, which is not worth compiling.
class Labels {
 public:
  Labels(const schedule::OrderForm& form, const runtime::Problem& problem, std::size_t side)
      : batch_(problem.batch), label_(form.simple.graph, form.labels.value()[side], problem.arguments) {}

  i32 of(i32 b, i32 h, i32 token) {
    ir::Point at = runtime::first_point(batch_, b, h);
    at.q += token;
    at.kv += token;
    return static_cast<i32>(label_.run(at).integer);
  }

 private:
  const abi::Batch& batch_;
  ir::Interpreter label_;
};

/// For each slot of a box in Morton order, its place in raster order. A panel of queries is then a small box itself,
/// which keeps fewer keys than a few whole lines do.
std::vector<i32> morton_order(const abi::Lattice& lattice) {
  std::vector<i32> places{0};
  for (i32 bit = 0; 1 << bit < tile_rows; ++bit) {
    i32 inner_bits = 0;
    for (i32 a = abi::lattice_axes - 1; a >= 0; inner_bits += lattice.axes[a--].box_shift) {
      if (bit >= lattice.axes[a].box_shift) continue;
      for (std::size_t i = 0, half = places.size(); i < half; ++i)
        places.push_back(places[i] | 1 << (inner_bits + bit));
    }
  }
  return places;
}

/// Keys stay in raster order, in which they lie nearer to each other in memory.
template <class LabelOf>
void lay_out_boxes(const abi::Lattice& lattice, bool of_queries, LabelOf label_of, std::span<i32> tokens) {
  const std::vector<i32> places = morton_order(lattice);
  const auto box = static_cast<i32>(places.size());
  const i32 in_morton_order = of_queries ? abi::slots_in_boxes(lattice) : 0;
  for (i32 slot = 0; slot < lattice.slots; ++slot) {
    const i32 place = slot < in_morton_order ? slot - slot % box + places[slot % box] : slot;
    tokens[slot] = abi::contents_of(lattice, place, false).token;
  }
  i32 spare = abi::first_spare_slot(lattice);
  for (i32& token : tokens.first(abi::slots_in_boxes(lattice))) {
    if (token >= 0 && spare < lattice.slots && label_of(token) != 0) tokens[spare++] = std::exchange(token, -1);
  }
}

template <class LabelOf>
void sort_groups(i32 len, LabelOf label_of, std::span<i32> tokens, std::span<i32> labels) {
  std::ranges::fill(tokens, -1);
  std::iota(tokens.begin(), tokens.begin() + len, 0);
  for (i32 token = 0; token < len; ++token) labels[token] = label_of(token);
  std::sort(tokens.begin(), tokens.begin() + len,
            [&](i32 x, i32 y) { return std::pair(labels[x], x) < std::pair(labels[y], y); });
}

class HostOrderer final : public runtime::Orderer {
 public:
  explicit HostOrderer(const schedule::OrderForm& form) : form_(form) {}

  void prepare() const override {}
  bool is_prepared() const override { return true; }
  void prepare_with(std::span<const Request> /*requests*/) const override {}
  std::size_t label_bytes(const runtime::Problem& /*problem*/) const override { return 0; }

  void fill(const runtime::Problem& problem, const abi::OrderingArguments& tables, void* /*label_memory*/,
            const runtime::Queue& queue) const override {
    reporting_out_of_memory("planning", [&] {
      if (!form_.is_lattice) {
        *tables.is_sorted = is_worth_sorting(problem, tables, 0) || is_worth_sorting(problem, tables, 1) ? 1 : 0;
        if (*tables.is_sorted == 0) return;
      }
      const i32 of_queries = tables.sides[0].sequences * tables.sides[0].heads;
      for_each_task(
          of_queries + tables.sides[1].sequences * tables.sides[1].heads, queue.threads, [&](std::int64_t task) {
            const std::size_t side = task < of_queries ? 0 : 1;
            fill_plane(problem, tables.sides[side], side, static_cast<i32>(side == 0 ? task : task - of_queries));
          });
    });
  }

  void run_if(const abi::Gate& gate, bool /*follows_other*/, const std::function<void()>& work) const override {
    if ((*gate.is_sorted != 0) == gate.opens_if_sorted) work();
  }

 private:
  bool is_worth_sorting(const runtime::Problem& problem, const abi::OrderingArguments& tables, std::size_t side) const {
    Labels labels(form_, problem, side);
    const auto label = [&](i32 b, i32 h, i32 token) { return labels.of(b, h, token); };
    const i32 samples = abi::samples_of(tables.sides[side]);
    abi::Disorder seen;
    for (i32 sample = 0; sample < samples; ++sample) abi::add_sample(tables.sides[side], sample, label, seen);
    return abi::repays_sorting(seen, samples);
  }

  void fill_plane(const runtime::Problem& problem, const Side& table, std::size_t side, i32 plane) const {
    std::optional<Labels> labels;
    if (form_.labels) labels.emplace(form_, problem, side);
    const auto label_of = [&](i32 token) {
      return labels ? labels->of(plane / table.heads, plane % table.heads, token) : 0;
    };
    const auto slots = static_cast<std::size_t>(table.lattice.slots);
    const std::span tokens(table.tokens + plane * slots, slots);
    if (form_.is_lattice) return lay_out_boxes(table.lattice, side == 0, label_of, tokens);
    sort_groups(table.lattice.len, label_of, tokens, {table.spare + plane * slots, slots});
  }

  const schedule::OrderForm& form_;
};

}  // namespace

/// For one core.
schedule::BoxCosts box_costs(const runtime::KernelKey& key) {
  constexpr double operations_per_microsecond = 1e5;
  return {.tiles = {{tile_rows, 2 * (key.head_dim + key.value_dim) / operations_per_microsecond, tile_panels}},
          .fixed_microseconds = 500,
          .sorting_microseconds = 50000};
}

std::unique_ptr<runtime::Orderer> make_orderer(const schedule::OrderForm& form, const runtime::KernelKey& /*key*/) {
  return std::make_unique<HostOrderer>(form);
}

}  // namespace maskl::cpu
