#include "compiler/schedule/tables.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "abi/launch.h"
#include "compiler/ir/print.hpp"
#include "compiler/passes/tape.hpp"

namespace maskl::schedule {
namespace {

using ir::Id;
using ir::Op;

constexpr ir::Uses by_pair = ir::uses_q | ir::uses_kv | ir::uses_score;

/// Of an Int that is this much of q and of kv, plus something that is the same throughout a tile. They wrap as Ints do.
struct Slopes {
  std::uint64_t q = 0;
  std::uint64_t kv = 0;
};

std::optional<Slopes> slopes_of(const ir::Graph& graph, Id id, const std::vector<std::optional<Slopes>>& known) {
  const ir::Node& node = graph[id];
  if (node.type != ir::Type::Int || (node.uses & ir::uses_score) != 0) return std::nullopt;
  if ((node.uses & (ir::uses_q | ir::uses_kv)) == 0) return Slopes{};
  if (node.op == Op::Var) return (node.uses & ir::uses_q) != 0 ? Slopes{1, 0} : Slopes{0, 1};
  if (node.args.empty() || !known[ir::index_of(node.args.front())] || !known[ir::index_of(node.args.back())])
    return std::nullopt;
  const Slopes first = *known[ir::index_of(node.args.front())];
  const Slopes last = *known[ir::index_of(node.args.back())];
  if (node.op == Op::Neg) return Slopes{-first.q, -first.kv};
  if (node.op == Op::Add) return Slopes{first.q + last.q, first.kv + last.kv};
  if (node.op == Op::Sub) return Slopes{first.q - last.q, first.kv - last.kv};
  const auto factor = std::ranges::find(node.args, Op::Const, [&](Id operand) { return graph[operand].op; });
  if (node.op != Op::Mul || factor == node.args.end()) return std::nullopt;
  const auto times = static_cast<std::uint64_t>(graph[*factor].imm);
  return Slopes{(first.q + last.q) * times, (first.kv + last.kv) * times};
}

bool is_var(const ir::Graph& graph, Id id, ir::Var var) {
  return graph[id].op == Op::Var && graph[id].imm == static_cast<std::int64_t>(var);
}

/// Whether an index is `position - offset` rather than `position`. Nothing if it is neither.
std::optional<bool> counts_from_first(const ir::Graph& graph, Id index, ir::Var position, ir::Var offset) {
  if (is_var(graph, index, position)) return false;
  const ir::Node& node = graph[index];
  if (node.op == Op::Sub && is_var(graph, node.args[0], position) && is_var(graph, node.args[1], offset)) return true;
  return std::nullopt;
}

std::optional<TileAxes> tile_axes_of(const ir::Graph& graph, Id load) {
  const std::vector<Id>& indices = graph[load].args;
  std::vector<std::optional<Slopes>> slopes(graph.size());
  for (const Id id : graph.post_order(indices)) slopes[ir::index_of(id)] = slopes_of(graph, id, slopes);
  std::optional<std::size_t> query, key;
  for (std::size_t axis = 0; axis < indices.size(); ++axis) {
    if ((graph[indices[axis]].uses & by_pair) == 0) continue;
    const Slopes of_axis = slopes[ir::index_of(indices[axis])].value_or(Slopes{});
    std::optional<std::size_t>& side = of_axis.q == 1 ? query : key;
    if (side || of_axis.q + of_axis.kv != 1 || of_axis.q > 1) return std::nullopt;
    side = axis;
  }
  return query && key ? std::optional(TileAxes{*query, *key}) : std::nullopt;
}

std::optional<TileRead> as_tile(const ir::Graph& graph, Id id) {
  const ir::Node& node = graph[id];
  if (node.op != Op::Load || node.type != ir::Type::Float) return std::nullopt;
  const std::optional<TileAxes> axes = tile_axes_of(graph, id);
  if (!axes) return std::nullopt;
  const std::optional<bool> queries = counts_from_first(graph, node.args[axes->query], ir::Var::Q, ir::Var::QOffset);
  const std::optional<bool> keys = counts_from_first(graph, node.args[axes->key], ir::Var::Kv, ir::Var::KvOffset);
  if (!queries || !keys) return std::nullopt;
  return TileRead{id, *axes, *queries, *keys};
}

bool reads_floats_by_pair(const ir::Graph& graph, Id id, const std::vector<Reach>& reaches) {
  const ir::Node& node = graph[id];
  return node.op == Op::Load && node.type == ir::Type::Float && reaches[ir::index_of(id)] == Reach::pair &&
         (node.uses & ir::uses_score) == 0;
}

/// How a value varies over a square of pairs whose first query and key are multiples of its side, as the offsets are.
class WithinSquare {
 public:
  WithinSquare(const ir::Graph& graph, Id root)
      : graph_(graph), slopes_(graph.size()), kinds_(graph.size(), Kind::other) {
    for (const Id id : graph.post_order(std::array{root})) classify(id);
  }

  bool has_diagonals(Id id) const { return kind_of(id) == Kind::by_distance; }

 private:
  /// A run is a row's or a column's number, plus a multiple of the side that is the same throughout.
  enum class Kind : std::uint8_t { fixed, run, by_distance, other };
  static constexpr std::int64_t side = abi::warp_rows;

  Kind kind_of(Id id) const { return kinds_[ir::index_of(id)]; }
  bool follows_diagonals(Id id) const { return kind_of(id) == Kind::fixed || has_diagonals(id); }
  bool is_multiple(Id id) const {
    return is_var(graph_, id, ir::Var::QOffset) || is_var(graph_, id, ir::Var::KvOffset) ||
           (graph_[id].op == Op::Const && graph_[id].imm % side == 0);
  }

  /// Of an operator whose first operand is a run.
  Kind kind_after_run(Op op, Id operand) const {
    if (op == Op::Add || op == Op::Sub) return is_multiple(operand) ? Kind::run : Kind::other;
    if (graph_[operand].op != Op::Const) return Kind::other;
    const std::int64_t number = graph_[operand].imm, low_bits = number & (side - 1);
    if (op == Op::Shr && number > 0 && number < 63 && std::int64_t{1} << number >= side) return Kind::fixed;
    if (op == Op::BitAnd && (low_bits == 0 || low_bits == side - 1)) return low_bits == 0 ? Kind::fixed : Kind::run;
    if (number <= 0 || low_bits != 0) return Kind::other;
    return op == Op::FloorDiv ? Kind::fixed : (op == Op::Mod ? Kind::run : Kind::other);
  }

  void classify(Id id) {
    const ir::Node& node = graph_[id];
    if ((node.uses & ir::uses_score) != 0) return;
    Kind& kind = kinds_[ir::index_of(id)];
    std::optional<Slopes>& linear = slopes_[ir::index_of(id)] = slopes_of(graph_, id, slopes_);
    if (node.args.empty() && (node.uses & by_pair) != 0) {
      kind = node.op == Op::Var ? Kind::run : Kind::other;
    } else if (std::ranges::all_of(node.args, [&](Id operand) { return kind_of(operand) == Kind::fixed; })) {
      kind = Kind::fixed;
    } else if (std::ranges::all_of(node.args, [&](Id operand) { return follows_diagonals(operand); }) ||
               (linear && linear->q + linear->kv == 0)) {
      kind = Kind::by_distance;
    } else if (node.type == ir::Type::Int && node.args.size() == 2) {
      const bool is_swapped = kind_of(node.args[1]) == Kind::run && (node.op == Op::Add || node.op == Op::BitAnd);
      const Id run = node.args[is_swapped ? 1 : 0];
      if (kind_of(run) == Kind::run) kind = kind_after_run(node.op, node.args[is_swapped ? 0 : 1]);
      if (kind == Kind::run) linear = slopes_[ir::index_of(run)];
    }
    if (kind == Kind::fixed) linear = Slopes{};
  }

  const ir::Graph& graph_;
  std::vector<std::optional<Slopes>> slopes_;
  std::vector<Kind> kinds_;
};

/// Sharing a value takes a shuffle, which only a read or some arithmetic repays.
bool is_worth_sharing(const ir::Graph& graph, Id value, const std::vector<Reach>& reaches) {
  constexpr std::size_t least_cost = 8;
  std::size_t cost = 0;
  for (const Id id : graph.post_order(std::array{value})) {
    if (reaches[ir::index_of(id)] != Reach::distance) continue;
    cost += graph[id].op == Op::Load ? least_cost : passes::compile_cost(graph, id);
  }
  return cost >= least_cost;
}

}  // namespace

std::vector<Reach> reaches_of(const ir::Graph& graph, std::span<const Id> roots) {
  std::vector<Reach> reaches(graph.size(), Reach::head);
  std::vector<std::optional<Slopes>> slopes(graph.size());
  for (const Id id : graph.post_order(roots)) {
    const ir::Node& node = graph[id];
    const std::optional<Slopes> linear = slopes[ir::index_of(id)] = slopes_of(graph, id, slopes);
    const bool operands_reach_by_distance = std::ranges::all_of(node.args, [&](Id operand) {
      return reaches[ir::index_of(operand)] == Reach::head || reaches[ir::index_of(operand)] == Reach::distance;
    });
    Reach& reach = reaches[ir::index_of(id)];
    switch (node.uses & by_pair) {
      case 0: reach = Reach::head; break;
      case ir::uses_q: reach = Reach::query; break;
      case ir::uses_kv: reach = Reach::key; break;
      case ir::uses_q | ir::uses_kv:
        reach = operands_reach_by_distance || (linear && linear->q + linear->kv == 0) ? Reach::distance : Reach::pair;
        break;
      default: reach = Reach::pair;
    }
  }
  return reaches;
}

bool has_diagonals_in_squares(const ir::Graph& graph, Id load) { return WithinSquare(graph, load).has_diagonals(load); }

bool is_separable(const ir::Graph& graph, Id load) {
  const std::vector<Id>& indices = graph[load].args;
  std::vector<bool> separable(graph.size());
  const auto is_known = [&](Id id) -> bool { return separable[ir::index_of(id)]; };
  const auto is_uniform = [&](Id id) { return (graph[id].uses & by_pair) == 0; };
  for (const Id id : graph.post_order(indices)) {
    const ir::Node& node = graph[id];
    const ir::Uses uses = node.uses & by_pair;
    const bool is_linear = node.op == Op::Neg || node.op == Op::Add || node.op == Op::Sub ||
                           (node.op == Op::Mul && std::ranges::any_of(node.args, is_uniform));
    separable[ir::index_of(id)] = uses == 0 || uses == ir::uses_q || uses == ir::uses_kv ||
                                  (node.type == ir::Type::Int && is_linear && std::ranges::all_of(node.args, is_known));
  }
  return std::ranges::all_of(indices, is_known);
}

ScoreTables classify_tables(const ir::Graph& graph, std::span<const Id> roots) {
  constexpr std::size_t most_diagonals = 4;
  const std::vector<Reach> reaches = reaches_of(graph, roots);
  ScoreTables tables;
  std::vector<bool> is_tried(graph.size());
  const auto try_diagonal = [&](Id id) {
    if (reaches[ir::index_of(id)] != Reach::distance || is_tried[ir::index_of(id)]) return;
    is_tried[ir::index_of(id)] = true;
    if (tables.diagonals.size() < most_diagonals && is_worth_sharing(graph, id, reaches))
      tables.diagonals.push_back(id);
  };
  for (const Id id : graph.post_order(roots)) {
    if (reaches[ir::index_of(id)] != Reach::pair) continue;
    std::ranges::for_each(graph[id].args, try_diagonal);
    if (!tables.tile) {
      tables.tile = as_tile(graph, id);
      if (tables.tile) continue;
    }
    if (!tables.lookup && reads_floats_by_pair(graph, id, reaches) && is_separable(graph, id)) tables.lookup = id;
  }
  std::ranges::for_each(roots, try_diagonal);
  return tables;
}

std::vector<PairGradient> pair_gradients_of(const ir::Graph& graph, const passes::Derivatives& derivatives) {
  std::vector<Id> reads;
  for (const passes::ReadDerivative& one : derivatives.by_read) reads.push_back(one.read);
  const std::vector<Reach> reaches = reaches_of(graph, reads);
  std::vector<PairGradient> stored, others;
  for (std::size_t i = 0; i < reads.size(); ++i) {
    if (!reads_floats_by_pair(graph, reads[i], reaches)) continue;
    const bool is_alone = std::ranges::count(reads, graph[reads[i]].imm, [&](Id id) { return graph[id].imm; }) == 1;
    const std::optional<TileAxes> axes = is_alone ? tile_axes_of(graph, reads[i]) : std::nullopt;
    (axes ? stored : others).push_back({i, axes});
  }
  stored.insert(stored.end(), others.begin(), others.end());
  return stored;
}

std::vector<std::string> describe_reads(const ir::Graph& graph, const passes::Hoisted& score) {
  std::vector<Id> roots{score.value};
  for (const passes::TokenTable& table : score.tokens) roots.push_back(table.value);
  const std::vector<Reach> reaches = reaches_of(graph, roots);
  const auto way_of = [&](Id id) {
    switch (reaches[ir::index_of(id)]) {
      case Reach::head: return "once for each head";
      case Reach::query: return "a vector by query";
      case Reach::key: return "a vector by key";
      case Reach::distance: return "by diagonal";
      case Reach::pair: break;
    }
    if (!reads_floats_by_pair(graph, id, reaches) || !is_separable(graph, id)) return "gathered for each pair";
    if (has_diagonals_in_squares(graph, id)) return "by a query's offset plus a key's, and its gradient by diagonal";
    return tile_axes_of(graph, id) ? "a tile" : "by a query's offset plus a key's";
  };
  std::vector<std::string> lines;
  for (const Id id : graph.post_order(roots)) {
    if (graph[id].op == Op::Load) lines.push_back(fmt::format("{}: {}", ir::print(graph, id), way_of(id)));
  }
  return lines;
}

}  // namespace maskl::schedule
