#include "compiler/passes/hoist.hpp"

#include <algorithm>
#include <iterator>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "compiler/passes/dependence.hpp"
#include "core/fail.hpp"

namespace maskl::passes {
namespace {

using ir::Op;

void check_row_and_value(Expr count) {
  const auto is_prefix = [](Expr x) { return x.op() == Op::Prefix; };
  if (!is_uniform(count) || std::ranges::any_of(post_order(count), is_prefix)) {
    fail(ErrorCode::unsupported,
         "the row and the value of count() cannot depend on score or on another count(); compute that part beforehand "
         "and bind it as a parameter");
  }
}

/// The one-sided nodes that the pair's code uses directly, in the order it meets them.
std::vector<Expr> largest_one_sided_parts(const std::vector<Expr>& roots, const ParameterSet& pinned) {
  std::unordered_set<ir::Id> holds_pinned;
  const auto is_pinned = [&](Expr x) { return holds_pinned.contains(x.id()); };
  const auto can_move = [&](Expr x) { return side_of(x) && !is_pinned(x); };
  std::vector<Expr> parts;
  for (const Expr x : post_order(roots)) {
    const std::vector<Expr> operands = x.operands();
    const bool reads_pinned = (x.op() == Op::Load || x.op() == Op::Scalar) && pinned[static_cast<std::size_t>(x.imm())];
    // No gradient flows through an Int or a Bool, so those move whatever they read.
    if (is_real(x.type()) && (reads_pinned || std::ranges::any_of(operands, is_pinned))) {
      holds_pinned.insert(x.id());
    }
    if (!can_move(x)) std::ranges::copy_if(operands, std::back_inserter(parts), can_move);
  }
  std::ranges::copy_if(roots, std::back_inserter(parts), can_move);
  return parts;
}

}  // namespace

Expr hoist_counts(Expr root, std::vector<CountTable>& tables) {
  Builder& builder = root.builder();
  return rewrite(root, [&](Expr, Expr x) {
    if (x.op() != Op::Count) return x;
    std::vector<ir::Id> args = x.node().args;
    const ir::Id position = std::exchange(args.back(), builder.integer(0).id());
    const Expr count = builder[builder.graph().with_args(x.id(), std::move(args))];

    const auto index = std::ranges::find(tables, count.id(), &CountTable::count) - tables.begin();
    if (index == std::ssize(tables)) {
      check_row_and_value(count);
      if (tables.size() == max_count_tables) {
        fail(ErrorCode::limit, "count() is used on more than the limit of {} different rows and values",
             max_count_tables);
      }
      tables.push_back({count.id()});
    }
    return builder[builder.graph().table_read(Op::Prefix, index, ir::Type::Int, x.uses(), {position})];
  });
}

std::vector<Expr> hoist_tokens(const std::vector<Expr>& roots, Hoist what, std::vector<TokenTable>& tables,
                               const ParameterSet& pinned) {
  Builder& builder = roots.front().builder();
  const TokenCosts costs(roots);
  std::vector<Expr> parts = largest_one_sided_parts(roots, pinned);
  // Searches gain the most, so they get their tables first.
  const auto others = std::stable_partition(parts.begin(), parts.end(), [&](Expr x) { return costs[x].searches; });
  if (what == Hoist::Searches) parts.erase(others, parts.end());

  std::unordered_map<ir::Id, ir::Id> tokens;
  for (const Expr part : parts) {
    if (tables.size() == max_token_tables) break;
    const bool is_worth_it = costs[part].is_high() || (what == Hoist::AllReads && costs[part].reads_memory);
    if (!is_worth_it || tokens.contains(part.id())) continue;
    tokens.emplace(part.id(), builder.graph().table_read(Op::Token, std::ssize(tables), part.type(), part.uses(), {},
                                                         part.range()));
    const Side side = (part.uses() & ir::uses_q) != 0 ? Side::Query : Side::Key;
    tables.push_back({side, part.id(), part.type() == ir::Type::Float || part.range().fits_32_bits()});
  }
  const auto read_token = [&](Expr original, Expr rebuilt) {
    const auto found = tokens.find(original.id());
    return found == tokens.end() ? rebuilt : builder[found->second];
  };
  std::vector<Expr> results = roots;
  for (Expr& root : results) root = rewrite(root, read_token);
  return results;
}

}  // namespace maskl::passes
