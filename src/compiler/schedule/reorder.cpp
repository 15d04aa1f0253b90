#include "compiler/schedule/reorder.hpp"

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "abi/batch.h"
#include "compiler/passes/dependence.hpp"

namespace maskl::schedule {
namespace {

using ir::Op;
using ir::Var;
using passes::Expr;

/// No text can spell them.
constexpr std::array<std::string_view, order_parameters> names{"q.tokens",  "q.len",  "q.offset",
                                                               "kv.tokens", "kv.len", "kv.offset"};

constexpr ir::Range positions{-abi::position_limit, abi::position_limit - 1};
constexpr ir::Range counts{1, abi::position_limit};

/// (x - y) % n == 0 as x % n == y % n. Bounds see nothing in the first, but within a box both sides of the second
/// are constant.
Expr with_sides_apart(Expr comparison) {
  if (comparison.op() != Op::Eq && comparison.op() != Op::Ne) return comparison;
  const auto is_zero = [](Expr x) { return x.type() == ir::Type::Int && x.range() == ir::Range{0, 0}; };
  const bool zero_leads = is_zero(comparison.operand(0));
  const Expr rest = comparison.operand(zero_leads ? 1 : 0);
  if (!is_zero(comparison.operand(zero_leads ? 0 : 1)) || (rest.op() != Op::Mod && rest.op() != Op::BitAnd))
    return comparison;
  const bool modulus_leads = rest.op() == Op::BitAnd && is_uniform(rest.operand(0));
  const Expr modulus = rest.operand(modulus_leads ? 0 : 1);
  Expr difference = rest.operand(modulus_leads ? 1 : 0);
  const ir::Range bits = modulus.range();
  const bool keeps_low_bits = rest.op() == Op::BitAnd && bits.is_point() && bits.low >= 0 &&
                              bits.low <= abi::position_limit && (bits.low & (bits.low + 1)) == 0;
  if (!is_uniform(modulus) || (rest.op() == Op::BitAnd && !keeps_low_bits)) return comparison;
  if (difference.op() == Op::Abs) difference = difference.operand(0);
  if (difference.op() != Op::Sub && (difference.op() != Op::BitXor || !keeps_low_bits)) return comparison;
  const Expr x = difference.operand(0);
  const Expr y = difference.operand(1);
  if (!side_of(x) || !side_of(y)) return comparison;
  if (!keeps_low_bits && !passes::range_without_wrapping(Op::Sub, x.range(), y.range())) return comparison;
  return apply(comparison.op(), apply(rest.op(), x, modulus), apply(rest.op(), y, modulus));
}

/// What one side's variables become.
struct Slot {
  Expr position, holds_token, offset, len;
};

class Substitution {
 public:
  /// Without `reads_tokens`, slots hold the tokens in the caller's order.
  Substitution(const OrderForm& form, ir::Graph& to, bool reads_tokens)
      : form_(form),
        from_(form.simple.graph),
        builder_(to),
        queries_(slot_of(0, reads_tokens)),
        keys_(slot_of(1, reads_tokens)) {}

  /// It folds nothing, since how a program was written decides which of its reads are guarded.
  ir::Id copy(ir::Id root) {
    ir::Graph& to = builder_.graph();
    for (const ir::Id id : from_.post_order(std::array{root})) {
      const ir::Node& node = from_[id];
      std::vector<ir::Id> operands = node.args;
      for (ir::Id& operand : operands) operand = copies_.at(operand);
      if (node.op == Op::Const) {
        copies_.emplace(id, to.constant(node.type, ir::datum_of(node)));
      } else if (node.op == Op::Var) {
        copies_.emplace(id, variable(static_cast<Var>(node.imm)).id());
      } else {
        copies_.emplace(id, to.make(node.op, std::move(operands), node.imm));
      }
    }
    return copies_.at(root);
  }

  ir::Id copy_mask(ir::Id mask) {
    const Expr is_pair = queries_.holds_token && keys_.holds_token;
    return builder_.graph().make(Op::And, {is_pair.id(), copy(mask)});
  }

 private:
  Expr variable(Var var) {
    const Slot& slot = var == Var::Q || var == Var::QOffset || var == Var::QLen ? queries_ : keys_;
    if (var == Var::Q || var == Var::Kv) return slot.position;
    if (var == Var::QOffset || var == Var::KvOffset) return slot.offset;
    return var == Var::QLen || var == Var::KvLen ? slot.len : builder_.var(var);
  }

  /// Padding gets the position of some token, so that no read is out of range on its account.
  Slot slot_of(std::size_t side, bool reads_tokens) {
    const auto first = static_cast<std::int64_t>(from_.parameters().size() + side * order_parameters / 2);
    const Expr len = clamp(builder_.make(Op::Scalar, {}, first + 1), counts);
    const Expr offset = clamp(builder_.make(Op::Scalar, {}, first + 2), positions);
    const auto plane = [&](ir::Uses uses, Var var) {
      return (uses_of_order(form_, side) & uses) != 0 ? builder_.var(var) : builder_.integer(0);
    };
    Expr token = max(builder_.var(side == 0 ? Var::Q : Var::Kv), 0);
    if (reads_tokens)
      token = builder_.make(Op::Load, {plane(ir::uses_b, Var::B), plane(ir::uses_h, Var::H), token}, first);
    return {clamp(offset + max(min(token, len - 1), 0), positions),
            form_.is_lattice ? token >= 0 : builder_.boolean(true), offset, len};
  }

  const OrderForm& form_;
  const ir::Graph& from_;
  passes::Builder builder_;
  Slot queries_, keys_;
  std::unordered_map<ir::Id, ir::Id> copies_;
};

}  // namespace

passes::Optimised reorder(const OrderForm& form, const std::vector<std::string>* d_params) {
  OrderForm given = form;
  passes::Builder builder(given.simple.graph);
  Expr mask = rewrite(builder[form.simple.mask], [](Expr, Expr x) { return with_sides_apart(x); });
  // This changes nothing, but the labels ascend, so bounds on them are tight whatever the ids.
  if (!form.is_lattice) mask = mask && equal(builder[form.labels.value()[0]], builder[form.labels.value()[1]]);

  std::vector<Parameter> parameters = form.simple.graph.parameters();
  passes::PipelineOptions options{.fold_score_into_mask = false, .tables_all_reads = true};
  if (d_params != nullptr) {
    passes::ParameterSet& wanted = options.backward.emplace();
    for (std::size_t i = 0; i < parameters.size(); ++i)
      wanted[i] = std::ranges::count(*d_params, parameters[i].type.name) > 0;
  }
  for (const std::string_view name : names) {
    const ParamType table{.name = std::string(name), .dtype = DType::i32, .rank = 3, .is_tensor = true};
    parameters.push_back(
        {.type = name.ends_with("tokens") ? table : ParamType{.name = table.name}, .in_mask = true, .in_score = true});
  }

  // It starts from the simplified mask, which is the same for all programs that share a plan.
  ir::Program program{.graph = ir::Graph(std::move(parameters))};
  Substitution in_slots(given, program.graph, true);
  program.mask = in_slots.copy_mask(mask.id());
  program.score = in_slots.copy(form.simple.score);
  // The search for bad reads may take the pairs in any order, and shapes prove more in the caller's.
  Substitution in_order(given, program.graph, false);
  const ir::Id written_mask = in_order.copy(form.written_mask);
  const ir::Id written_score = in_order.copy(form.written_score);
  passes::Optimised result = passes::optimise(program, options);
  result.written_mask = written_mask;
  result.written_score = written_score;
  return result;
}

bool is_order_parameter(const Parameter& parameter) { return std::ranges::count(names, parameter.type.name) > 0; }

bool is_reordered(const ir::Graph& graph, const passes::Hoisted& mask) {
  if (graph.parameters().empty() || !is_order_parameter(graph.parameters().back())) return false;
  std::vector<ir::Id> roots;
  roots.reserve(mask.tokens.size());
  for (const passes::TokenTable& table : mask.tokens) roots.push_back(table.value);
  return std::ranges::any_of(graph.post_order(roots), [&](ir::Id id) {
    return graph[id].op == Op::Load && is_order_parameter(graph.parameters()[static_cast<std::size_t>(graph[id].imm)]);
  });
}

ir::Uses uses_of_order(const OrderForm& form, std::size_t side) {
  return form.labels ? form.simple.graph[(*form.labels)[side]].uses : 0;
}

}  // namespace maskl::schedule
