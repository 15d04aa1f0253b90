#include "compiler/passes/bad_reads.hpp"

#include <algorithm>
#include <set>
#include <tuple>
#include <unordered_map>

#include "compiler/ir/indices.hpp"
#include "compiler/passes/dependence.hpp"

namespace maskl::passes {
namespace {

using ir::Op;

bool reads_score(Expr x) { return (x.uses() & ir::uses_score) != 0; }

class Tracer {
 public:
  explicit Tracer(BadReads& result) : result_(result), builder_(result.program.graph) {}

  void trace(ir::Id mask, std::optional<ir::Id> score) {
    const Expr root = builder_[score.value_or(mask)];
    for (const Expr x : post_order(root)) is_bad_.emplace(x.id(), condition_for(x));
    const Expr bad = score ? is_bad(root) && guard(builder_[mask]) : is_bad(root);
    const auto without_carrier = [](Expr, Expr x) { return x.op() == Op::WithGradient ? x.operand(0) : x; };
    result_.program.mask = rewrite(bad, without_carrier).id();
    result_.program.score = builder_.var(ir::Var::Score).id();
    if (is_never(bad)) result_.suspects.clear();
  }

 private:
  static bool is_never(Expr condition) { return condition.range().high == 0; }
  Expr is_bad(Expr x) const { return is_bad_.at(x.id()); }

  Expr guard(Expr condition) {
    result_.guard_uses |= condition.uses();
    return condition;
  }

  Expr condition_for(Expr x) {
    Expr any = builder_.boolean(false);
    for (const Expr operand : x.operands()) any = any || is_bad(operand);
    if (ir::reads_parameter(x.op())) return any || is_out_of_range(x);
    if (is_never(any)) return any;

    if (x.op() == Op::Select && !reads_score(x.operand(0))) {
      const Expr choice = x.operand(0);
      const Expr first = is_bad(x.operand(1));
      const Expr second = is_bad(x.operand(2));
      if (first.same(second)) return any;
      return is_bad(choice) || (guard(choice) && first) || (!choice && second);
    }
    if (x.op() != Op::And && x.op() != Op::Or && x.op() != Op::BitAnd && x.op() != Op::Mul) return any;
    const auto spoils = [&](Expr one, Expr other) {
      return is_never(is_bad(one)) ? is_bad(one) : is_bad(one) && (is_bad(other) || leaves_open(x.op(), other));
    };
    return spoils(x.operand(0), x.operand(1)) || spoils(x.operand(1), x.operand(0));
  }

  /// Whether the result still depends on the other operand, given this one.
  Expr leaves_open(Op op, Expr operand) {
    if (reads_score(operand)) return builder_.boolean(true);
    guard(operand);
    if (operand.type() == ir::Type::Bool) return op == Op::Or ? !operand : operand;
    return apply(Op::Ne, operand, builder_[builder_.graph().constant(operand.type(), {})]);
  }

  Expr is_out_of_range(Expr read) {
    const auto parameter = static_cast<std::size_t>(read.imm());
    const std::vector<Expr> operands = read.operands();
    const std::size_t axes = ir::indices_of(builder_.graph(), read.node()).size();
    Expr any = builder_.boolean(false);
    // This is how a program asks for the size of an axis.
    const auto is_constant = [](Expr index) { return index.op() == Op::Const; };
    if (read.op() == Op::Len && std::ranges::all_of(operands, is_constant)) return any;
    for (std::size_t axis = 0; axis < axes; ++axis) any = any || misses({parameter, axis, operands[axis].id()});
    // A token past the row would get the last one's count. Counting up to a large constant gives the total.
    if (read.op() == Op::Count && !is_uniform(operands.back())) {
      any = any || misses({parameter, axes, operands.back().id(), true});
    }
    return any;
  }

  Expr misses(const AxisRead& read) {
    const Expr index = builder_[read.index];
    if (reads_score(index)) return builder_.boolean(false);
    if (listed_.emplace(read.parameter, read.axis, read.index, read.takes_any_negative).second) {
      result_.suspects.push_back(read);
    }
    const Expr size =
        builder_.make(Op::Len, std::vector(read.axis, builder_.integer(0)), static_cast<std::int64_t>(read.parameter));
    return read.takes_any_negative ? index >= size : index >= size || index < -size;
  }

  BadReads& result_;
  Builder builder_;
  std::unordered_map<ir::Id, Expr> is_bad_;
  std::set<std::tuple<std::size_t, std::size_t, ir::Id, bool>> listed_;
};

}  // namespace

BadReads find_bad_reads(const ir::Graph& graph, ir::Id mask, std::optional<ir::Id> score) {
  BadReads result{};
  if ((graph[score.value_or(mask)].uses & ir::uses_memory) == 0) return result;
  result.program.graph = graph;
  Tracer(result).trace(mask, score);
  return result;
}

std::vector<ir::Id> searched_rows(const ir::Graph& graph, std::span<const ir::Id> roots) {
  std::vector<ir::Id> found;
  std::set<std::pair<std::int64_t, std::vector<ir::Id>>> rows;
  for (const ir::Id id : graph.post_order(roots)) {
    const ir::Node& node = graph[id];
    if (node.op != Op::Segment) continue;
    const std::vector row(node.args.begin(), node.args.end() - 1);
    const auto varies = [&](ir::Id index) { return (graph[index].uses & (uses_pair | ir::uses_score)) != 0; };
    if (std::ranges::none_of(row, varies) && rows.emplace(node.imm, row).second) found.push_back(id);
  }
  return found;
}

}  // namespace maskl::passes
