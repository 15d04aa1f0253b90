#include "compiler/passes/pipeline.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "compiler/passes/derivative.hpp"
#include "compiler/passes/expr.hpp"
#include "compiler/passes/hoist.hpp"
#include "compiler/passes/narrow.hpp"
#include "compiler/passes/prover/bounds.hpp"
#include "compiler/passes/simplified.hpp"
#include "compiler/passes/simplify.hpp"

namespace maskl::passes {
namespace {

using ir::Op;

void simplify_both(ir::Program& program) {
  const std::vector<ir::Id> roots = simplify(program.graph, std::array{program.mask, program.score});
  program.mask = roots[0];
  program.score = roots[1];
}

bool is_minus_infinity(Expr x) {
  return x.op() == Op::Const && ir::real_of(x.node()) == -std::numeric_limits<double>::infinity();
}

/// A plan must not come to depend on a parameter that only the score names.
bool can_join_mask(Expr condition) {
  const std::vector<Parameter>& parameters = condition.builder().graph().parameters();
  const auto is_foreign = [&](Expr x) {
    return ir::reads_parameter(x.op()) && !parameters[static_cast<std::size_t>(x.imm())].in_mask;
  };
  return (condition.uses() & ir::uses_score) == 0 && std::ranges::none_of(post_order(condition), is_foreign);
}

/// Carriers matter only to differentiate().
Expr without_carriers(Expr root) {
  return rewrite(root, [](Expr, Expr x) { return x.op() == Op::WithGradient ? x.operand(0) : x; });
}

/// Whether anything moved.
bool fold_score_into_mask(ir::Program& program) {
  Builder builder(program.graph);
  Expr mask = builder[program.mask];
  Expr score = builder[program.score];
  while (score.op() == Op::Select) {
    const Expr condition = without_carriers(score.operand(0));
    const bool keeps_when_true = is_minus_infinity(score.operand(2));
    if ((!keeps_when_true && !is_minus_infinity(score.operand(1))) || !can_join_mask(condition)) break;
    mask = mask && (keeps_when_true ? condition : !condition);
    score = score.operand(keeps_when_true ? 1 : 2);
  }
  program.mask = mask.id();
  return std::exchange(program.score, score.id()) != score.id();
}

Hoisted hoist(Expr root, Hoist what) {
  Hoisted result;
  const Expr counted = hoist_counts(narrow(root), result.counts);
  result.value = hoist_tokens({counted}, what, result.tokens).front().id();
  return result;
}

void add_score_and_derivatives(Expr score, const ParameterSet& wanted, Hoist what, Optimised& result) {
  Builder& builder = score.builder();
  std::vector<ir::Id> derived = differentiate(score, wanted).roots_with(score.id());
  for (ir::Id& root : derived) root = without_carriers(builder[root]).id();
  std::vector<Expr> roots;
  for (const ir::Id root : simplify(builder.graph(), derived)) {
    roots.push_back(hoist_counts(narrow(builder[root]), result.score.counts));
  }
  roots = hoist_tokens(roots, what, result.score.tokens, wanted);
  result.score.value = roots[0].id();
  Derivatives& derivatives = result.derivatives.emplace(Derivatives{.by_score = roots[1].id()});
  for (std::size_t i = 2; i < roots.size(); i += 2) derivatives.by_read.push_back({roots[i].id(), roots[i + 1].id()});
}

}  // namespace

std::vector<ir::Id> Derivatives::roots_with(ir::Id score) const {
  std::vector<ir::Id> roots{score, by_score};
  for (const auto& [read, derivative] : by_read) roots.insert(roots.end(), {read, derivative});
  return roots;
}

std::vector<ir::Id> Derivatives::roots_and_indices(const ir::Graph& graph, ir::Id score) const {
  std::vector<ir::Id> roots{score, by_score};
  for (const auto& [read, derivative] : by_read) {
    roots.push_back(derivative);
    roots.insert(roots.end(), graph[read].args.begin(), graph[read].args.end());
  }
  return roots;
}

ir::Program simplified(ir::Program program) {
  simplify_both(program);
  if (fold_score_into_mask(program)) simplify_both(program);
  return program;
}

Optimised optimise(const ir::Program& program, const PipelineOptions& options) {
  ir::Program simple = options.fold_score_into_mask ? simplified(program) : program;
  if (!options.fold_score_into_mask) simplify_both(simple);

  Optimised result;
  result.graph = std::move(simple.graph);
  result.written_mask = program.mask;
  result.written_score = program.score;
  Builder builder(result.graph);
  result.mask = hoist(builder[simple.mask], options.tables_all_reads ? Hoist::AllReads : Hoist::AllCostlyWork);
  const Hoist of_score = options.tables_all_reads ? Hoist::AllReads : Hoist::Searches;
  if (options.backward) {
    add_score_and_derivatives(builder[simple.score], *options.backward, of_score, result);
  } else {
    const Expr score = without_carriers(builder[simple.score]);
    result.score = hoist(score.id() == simple.score ? score : builder[simplify(result.graph, score.id())], of_score);
  }
  result.bounds = bound_tiles(builder[simple.mask]);

  const auto use_count_tables = [&](ir::Id& id) { id = hoist_counts(builder[id], result.mask.counts).id(); };
  for (Summary& summary : result.bounds.summaries) use_count_tables(summary.value);
  use_count_tables(result.bounds.may_keep);
  use_count_tables(result.bounds.must_keep);
  return result;
}

}  // namespace maskl::passes
