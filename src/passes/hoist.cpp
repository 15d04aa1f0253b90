#include "passes/hoist.hpp"

#include <algorithm>
#include <iterator>
#include <unordered_map>
#include <utility>

#include "core/fail.hpp"
#include "passes/dependence.hpp"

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
std::vector<Expr> largest_one_sided_parts(Expr root) {
  if (side_of(root)) return {root};
  std::vector<Expr> parts;
  for (const Expr x : post_order(root)) {
    if (side_of(x)) continue;
    std::ranges::copy_if(x.operands(), std::back_inserter(parts), [](Expr part) { return side_of(part).has_value(); });
  }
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
      tables.push_back({count.id()});
    }
    return builder[builder.graph().table_read(Op::Prefix, index, ir::Type::Int, x.uses(), {position})];
  });
}

Expr hoist_tokens(Expr root, Hoist what, std::vector<TokenTable>& tables) {
  Builder& builder = root.builder();
  const TokenCosts costs(root);
  std::vector<Expr> parts = largest_one_sided_parts(root);
  // Searches gain the most, so they get their tables first.
  const auto others = std::stable_partition(parts.begin(), parts.end(), [&](Expr x) { return costs[x].searches; });
  if (what == Hoist::Searches) parts.erase(others, parts.end());

  std::unordered_map<ir::Id, ir::Id> tokens;
  for (const Expr part : parts) {
    if (tables.size() == max_token_tables) break;
    if (!costs[part].is_high() || tokens.contains(part.id())) continue;
    tokens.emplace(part.id(), builder.graph().table_read(Op::Token, std::ssize(tables), part.type(), part.uses(), {},
                                                         part.range()));
    const Side side = (part.uses() & ir::uses_q) != 0 ? Side::Query : Side::Key;
    tables.push_back({side, part.id(), part.type() != ir::Type::Int || part.range().fits_32_bits()});
  }
  return rewrite(root, [&](Expr original, Expr rebuilt) {
    const auto found = tokens.find(original.id());
    return found == tokens.end() ? rebuilt : builder[found->second];
  });
}

}  // namespace maskl::passes
