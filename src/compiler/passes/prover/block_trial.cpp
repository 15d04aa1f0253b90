#include "compiler/passes/prover/block_trial.hpp"

#include <vector>

#include "compiler/passes/dependence.hpp"

namespace maskl::passes {
namespace {

using ir::Op;

constexpr int blocks_each_way = 4;
constexpr int max_operators = 24;
/// A tile of the usual 128 tokens spans too many smaller blocks.
constexpr int least_block_bits = 5;

bool is_block_index(Expr x) {
  if ((x.op() != Op::FloorDiv && x.op() != Op::Shr) || !side_of(x) || !is_uniform(x.operand(1))) return false;
  return x.operand(1).range().high >= (x.op() == Op::Shr ? least_block_bits : 1 << least_block_bits);
}

bool defeats_intervals(Expr x) {
  return !side_of(x) && (x.op() == Op::Mix || (x.op() == Op::Load && is_real(x.type())));
}

}  // namespace

std::optional<BlockIndices> block_indices_of(Expr condition) {
  std::optional<Expr> query;
  std::optional<Expr> key;
  bool is_opaque = false;
  int operators = 0;
  for (std::vector<Expr> pending = condition.operands(); !pending.empty();) {
    const Expr x = pending.back();
    pending.pop_back();
    if (is_uniform(x)) continue;
    if (is_block_index(x)) {
      std::optional<Expr>& index = side_of(x) == Side::Query ? query : key;
      if (index && !index->same(x)) return std::nullopt;
      index = x;
      continue;
    }
    // An inner condition could give the indices guards that the whole one lacks.
    if (x.op() == Op::Var || x.type() == ir::Type::Bool || ++operators > max_operators) return std::nullopt;
    is_opaque |= defeats_intervals(x);
    for (const Expr operand : x.operands()) pending.push_back(operand);
  }
  if (!is_opaque || !query || !key) return std::nullopt;
  return BlockIndices{*query, *key};
}

Interval try_each_block(Expr condition, const BlockIndices& indices, const Interval& queries, const Interval& keys) {
  // Should a sum wrap, the test of the spans below fails.
  const auto nth = [](const Interval& blocks, int n) { return min(blocks.low + n, blocks.high); };
  const auto is_covered = [](const Interval& blocks) { return blocks.high <= blocks.low + (blocks_each_way - 1); };

  Expr all = condition.builder().boolean(true);
  Expr any = !all;
  for (int row = 0; row < blocks_each_way; ++row) {
    for (int column = 0; column < blocks_each_way; ++column) {
      const Expr kept = rewrite(condition, [&](Expr original, Expr rebuilt) {
        if (original.same(indices.query)) return nth(queries, row);
        return original.same(indices.key) ? nth(keys, column) : rebuilt;
      });
      all = all && kept;
      any = any || kept;
    }
  }
  return provided(is_covered(queries) && is_covered(keys), between(all, any), condition);
}

}  // namespace maskl::passes
