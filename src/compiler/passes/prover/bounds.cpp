#include "compiler/passes/prover/bounds.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "compiler/ir/print.hpp"
#include "compiler/passes/dependence.hpp"
#include "compiler/passes/prover/block_trial.hpp"
#include "compiler/passes/prover/guards.hpp"
#include "compiler/passes/prover/interval.hpp"
#include "compiler/passes/prover/separate.hpp"
#include "compiler/passes/prover/summaries.hpp"

namespace maskl::passes {
namespace {

using ir::Op;
using ir::Type;
using ir::Var;

/// Each operator's bounds take some ten more, all of which must be compiled.
constexpr std::size_t max_bounded_operators = 1000;
constexpr std::size_t max_block_trials = 4;
constexpr int max_remarks_of_a_kind = 3;
constexpr std::size_t max_quoted_length = 80;

/// Whether the interval of a one-sided x is as narrow as can be when its operands' intervals are.
bool keeps_interval_tight(Expr x) {
  const auto varying = std::ranges::count_if(x.operands(), [](Expr operand) { return !is_uniform(operand); });
  switch (x.op()) {
    case Op::Var:
    case Op::Not:
    case Op::And:
    case Op::Or: return true;
    case Op::FloorDiv:
    case Op::Mod:
    case Op::Shl:
    case Op::Shr: return is_uniform(x.operand(1));
    case Op::BitAnd: return keeps_low_bits(x);
    case Op::BitOr:
    case Op::BitXor:
    case Op::Select: return false;
    default: return varying == 1 && !is_real(x.type());
  }
}

/// Whether an index is q or kv, give or take a uniform amount.
bool moves_with_each_token(Expr index, Side side) {
  if (side_of(index) != side) return false;
  while (index.op() == Op::Add || index.op() == Op::Sub) {
    if (!is_uniform(index.operand(0)) && !is_uniform(index.operand(1))) return false;
    index = index.operand(is_uniform(index.operand(0)) ? 1 : 0);
  }
  return index.op() == Op::Var;
}

bool reads_an_element_per_pair(Expr x) {
  const auto has_axis = [&](Side side) {
    return std::ranges::any_of(x.operands(), [&](Expr index) { return moves_with_each_token(index, side); });
  };
  return x.op() == Op::Load && has_axis(Side::Query) && has_axis(Side::Key);
}

std::string_view why_opaque(Expr x) {
  switch (x.op()) {
    case Op::Mix:
      return "is a hash of both q and kv, which can be proved only over blocks, as in hash(q // 64, kv // 64)";
    case Op::Load: return "reads floats at an index that depends on both q and kv; a bool or int table can be proved";
    case Op::In: return "searches a row of floats; a row of ints can be proved";
    default: return "is not known to be monotone, and depends on both q and kv";
  }
}

class Prover {
 public:
  explicit Prover(Expr mask) : nodes_(post_order(mask)), costs_({mask}), guards_(nodes_) {}

  TileBounds prove() && {
    find_tight_nodes();
    for (const Expr x : bound_leaves()) intervals_.emplace(x.id(), bound_inner(x));
    const Interval& root = intervals_.at(nodes_.back().id());
    result_.may_keep = root.high.id();
    result_.must_keep = root.low.id();
    return std::move(result_);
  }

 private:
  /// One-sided nodes that a tile's corners bound exactly and cheaply need no summary.
  void find_tight_nodes() {
    const auto is_tight = [&](Expr x) { return is_uniform(x) || tight_.contains(x.id()); };
    for (const Expr x : nodes_) {
      if (!side_of(x) || costs_[x].is_high() || costs_[x].reads_memory) continue;
      if (keeps_interval_tight(x) && std::ranges::all_of(x.operands(), is_tight)) tight_.insert(x.id());
    }
  }

  /// Walks down from the root as far as the nodes that are bounded whole, and returns those above, in post order.
  std::vector<Expr> bound_leaves() {
    std::vector<Expr> inner;
    std::unordered_set<ir::Id> needed{nodes_.back().id()};
    for (std::size_t at = nodes_.size(); at-- > 0;) {
      const Expr x = nodes_[at];
      if (!needed.contains(x.id())) continue;
      if (const std::optional<Interval> whole = bound_whole(x)) {
        intervals_.emplace(x.id(), *whole);
      } else if (inner.size() == max_bounded_operators) {
        remark(x, fmt::format("lies past the first {} operators, where the prover stops", max_bounded_operators));
        intervals_.emplace(x.id(), anything_like(x));
      } else {
        inner.push_back(x);
        for (const Expr input : choose_inputs(x)) needed.insert(input.id());
      }
    }
    std::ranges::reverse(inner);
    return inner;
  }

  std::optional<Interval> bound_whole(Expr x) {
    Builder& builder = x.builder();
    if (is_uniform(x)) return exactly(x);
    if (reads_an_element_per_pair(x)) {
      remark(x, "reads its own element for each pair; a table of blocks, such as t[q // 16, kv // 16], can be proved");
      return anything_like(x);
    }
    const std::optional<Side> side = side_of(x);
    if (!side) return std::nullopt;
    if (x.op() == Op::Var) {
      return side == Side::Query ? between(builder.var(Var::QFirst), builder.var(Var::QLast))
                                 : between(builder.var(Var::KvFirst), builder.var(Var::KvLast));
    }
    if (tight_.contains(x.id())) return std::nullopt;
    std::optional<Interval> extremes = summaries_.extremes({*side, x, guards_.of(x, *side)});
    if (!extremes) remark(x, fmt::format("is bounded loosely, because all {} summaries are taken", max_summaries));
    return extremes;
  }

  /// The nodes from whose intervals bound_inner makes that of x.
  std::vector<Expr> choose_inputs(Expr x) {
    if (x.type() != Type::Bool || block_trials_.size() == max_block_trials) return x.operands();
    const std::optional<BlockIndices> indices = block_indices_of(x);
    if (!indices) return x.operands();
    block_trials_.emplace(x.id(), *indices);
    return {indices->query, indices->key};
  }

  Interval bound_inner(Expr x) {
    if (const auto trial = block_trials_.find(x.id()); trial != block_trials_.end()) {
      const BlockIndices& indices = trial->second;
      return try_each_block(x, indices, intervals_.at(indices.query.id()), intervals_.at(indices.key.id()));
    }
    std::vector<Interval> operands;
    for (const Expr operand : x.operands()) operands.push_back(intervals_.at(operand.id()));
    std::optional<Interval> interval = bound_operator(x, operands);
    if (!interval) {
      if (!side_of(x)) remark(x, why_opaque(x));
      return bound_where_constant(x, operands);
    }
    if (const std::optional<Expr> may_match = ids_may_match(x)) {
      if (x.op() == Op::Eq) interval->high = interval->high && *may_match;
      if (x.op() == Op::Ne) interval->low = interval->low || !*may_match;
    }
    return *interval;
  }

  /// For a query's id compared with a key's: unless ids are sorted, two tiles' intervals overlap though no ids match.
  std::optional<Expr> ids_may_match(Expr x) {
    if ((x.op() != Op::Eq && x.op() != Op::Ne) || x.operand(0).type() != Type::Int) return std::nullopt;
    const Expr left = x.operand(0);
    const Expr right = x.operand(1);
    const std::optional<Side> left_side = side_of(left);
    const std::optional<Side> right_side = side_of(right);
    if (!left_side || !right_side || left_side == right_side) return std::nullopt;
    if (!costs_[left].unordered && !costs_[right].unordered) return std::nullopt;
    return summaries_.may_share_a_value({*left_side, left, guards_.of(x, *left_side)},
                                        {*right_side, right, guards_.of(x, *right_side)});
  }

  void remark(Expr x, std::string_view why) {
    std::vector<std::string>& remarks = result_.unproved;
    const auto repeats = [&](const std::string& old) { return old.ends_with(why); };
    if (std::ranges::count_if(remarks, repeats) == max_remarks_of_a_kind) return;
    std::string text = ir::print(x.builder().graph(), x.id(), " ");
    if (text.size() > max_quoted_length) text = text.substr(0, max_quoted_length) + "...";
    remarks.push_back(fmt::format("'{}' {}", text, why));
  }

  std::vector<Expr> nodes_;
  TokenCosts costs_;
  Guards guards_;
  TileBounds result_;
  Summaries summaries_{result_.summaries};
  std::unordered_set<ir::Id> tight_;
  std::unordered_map<ir::Id, BlockIndices> block_trials_;
  std::unordered_map<ir::Id, Interval> intervals_;
};

}  // namespace

TileBounds bound_tiles(Expr mask) { return Prover(separate(mask)).prove(); }

}  // namespace maskl::passes
