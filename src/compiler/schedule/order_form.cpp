#include "compiler/schedule/order_form.hpp"

#include <algorithm>
#include <set>

#include "compiler/passes/dependence.hpp"
#include "compiler/passes/hoist.hpp"
#include "compiler/passes/simplified.hpp"
#include "compiler/schedule/groups.hpp"
#include "compiler/schedule/lattice.hpp"
#include "compiler/schedule/selection.hpp"

namespace maskl::schedule {
namespace {

using ir::Op;
using passes::Expr;

/// The host evaluates a mask some thousand times to choose a box.
constexpr std::size_t most_nodes = 400;

/// Spares most programs a second simplification.
bool may_have_order(const passes::Optimised& program) {
  std::vector<ir::Id> roots{program.mask.value};
  for (const passes::TokenTable& table : program.mask.tokens) roots.push_back(table.value);
  const std::vector<ir::Id> nodes = program.graph.post_order(roots);
  return nodes.size() <= most_nodes && std::ranges::any_of(nodes, [&](ir::Id id) {
           const ir::Node& node = program.graph[id];
           return (node.uses & ir::uses_kv) != 0 &&
                  (node.op == Op::Mod || node.op == Op::BitAnd || node.op == Op::FloorDiv || node.op == Op::Shr ||
                   node.op == Op::Eq);
         });
}

}  // namespace

std::vector<Expr> terms_of(Expr chain, Op op) {
  std::vector<Expr> terms;
  std::set<ir::Id> seen;
  for (std::vector<Expr> pending{chain}; !pending.empty();) {
    const Expr x = pending.back();
    pending.pop_back();
    if (!seen.insert(x.id()).second) continue;
    if (x.op() == op) {
      pending.insert(pending.end(), {x.operand(1), x.operand(0)});
    } else {
      terms.push_back(x);
    }
  }
  return terms;
}

std::optional<OrderForm> order_form_of(const passes::Optimised& program) {
  if (!may_have_order(program) || selection_of(program.graph, program.mask)) return std::nullopt;
  OrderForm form{.simple = passes::simplified({program.graph, program.written_mask, program.written_score}),
                 .written_mask = program.written_mask,
                 .written_score = program.written_score};
  if (find_lattice(form) || find_groups(form)) return form;
  return std::nullopt;
}

passes::Optimised label_program(const OrderForm& form) {
  passes::Optimised program;
  program.graph = form.simple.graph;
  passes::Builder builder(program.graph);
  program.score.value = builder.var(ir::Var::Score).id();
  for (const passes::Side side : {passes::Side::Query, passes::Side::Key}) {
    const Expr label = builder[form.labels.value()[static_cast<std::size_t>(side)]];
    program.score.tokens.push_back({side, passes::hoist_counts(label, program.score.counts).id(), true});
  }
  return program;
}

}  // namespace maskl::schedule
