#include "compiler/schedule/lattice.hpp"

#include <algorithm>
#include <bit>
#include <functional>
#include <iterator>
#include <set>
#include <unordered_map>

#include "compiler/passes/dependence.hpp"

namespace maskl::schedule {
namespace {

using ir::Op;
using passes::Expr;

constexpr std::int64_t beyond_positions = std::int64_t{1} << 31;
constexpr std::array<ir::Uses, 2> sides{ir::uses_q, ir::uses_kv};

/// Follows the values that are made from positions, as far as their remainders.
class DigitWalk {
 public:
  using ValueOf = std::function<std::int64_t(ir::Id)>;

  DigitWalk(const ir::Graph& graph, ir::Id root, const ValueOf& value_of) : graph_(graph) {
    for (const ir::Id id : graph.post_order(std::array{root})) {
      if (const std::optional<Digit> digit = visit(graph[id], value_of)) digits_.emplace(id, *digit);
    }
  }

  std::array<std::set<std::int64_t>, 2> periods;
  std::array<std::optional<std::int64_t>, 2> origins;

 private:
  struct Digit {
    std::int64_t step = 1;                 ///< It moves once in so many positions.
    std::optional<std::int64_t> origin{};  ///< If it is a position less this amount.
  };

  /// The same for every pair of a call.
  bool is_fixed(ir::Id id) const {
    return graph_[id].type == ir::Type::Int && (graph_[id].uses & ~ir::uses_sequence) == 0;
  }

  std::optional<Digit> visit(const ir::Node& node, const ValueOf& value_of) {
    if ((node.uses & passes::uses_pair) == 0 || node.op == Op::Mix) return std::nullopt;
    if (node.op == Op::Var) return Digit{.origin = 0};
    if (node.args.size() == 2) {
      const bool swaps = ir::info_of(node.op).commutes && is_fixed(node.args[0]);
      const auto found = digits_.find(node.args[swaps ? 1 : 0]);
      const ir::Id other = node.args[swaps ? 0 : 1];
      if (found != digits_.end() && is_fixed(other)) {
        return with_number(node, found->second, std::clamp(value_of(other), -beyond_positions, beyond_positions));
      }
    }
    std::optional<Digit> finest;
    for (const ir::Id operand : node.args) {
      const auto found = digits_.find(operand);
      if (found != digits_.end() && (!finest || found->second.step < finest->step)) finest = Digit{found->second.step};
    }
    return finest;
  }

  Digit with_number(const ir::Node& node, Digit x, std::int64_t number) {
    const auto steps = [&](std::int64_t count) {
      return std::clamp<std::int64_t>(x.step * count, 1, beyond_positions);
    };
    const auto repeats_after = [&](std::int64_t period) {
      for (std::size_t side = 0; side < sides.size(); ++side) {
        if ((node.uses & sides[side]) != 0) periods[side].insert(period);
      }
    };
    const Op op = node.op;
    if ((op == Op::Add || op == Op::Sub) && x.origin) return {1, *x.origin + (op == Op::Add ? -number : number)};
    if (op == Op::Min || op == Op::Max) return x;
    if (op == Op::FloorDiv || op == Op::Shr) {
      std::optional<std::int64_t>& origin = origins[(node.uses & ir::uses_q) != 0 ? 0 : 1];
      if (!origin) origin = x.origin;
      return {steps(op == Op::Shr ? std::int64_t{1} << std::clamp<std::int64_t>(number, 0, 31) : number)};
    }
    if (op == Op::Mod) repeats_after(steps(std::abs(number)));
    if (op == Op::BitAnd) {
      const auto bits = static_cast<std::uint64_t>(number < 0 ? ~number : number);
      repeats_after(steps(std::int64_t{1} << std::min<int>(std::bit_width(bits), 31)));
    }
    // As in x - x // n * n.
    if (op == Op::Mul && x.step > 1) {
      repeats_after(x.step);
      return {std::max<std::int64_t>(x.step / std::max<std::int64_t>(std::abs(number), 1), 1)};
    }
    return {x.step};
  }

  const ir::Graph& graph_;
  std::unordered_map<ir::Id, Digit> digits_;
};

bool takes_remainders(Expr x) {
  // Any divisor will do to learn whether there are some.
  const DigitWalk walk(x.builder().graph(), x.id(), [](ir::Id) { return 2; });
  return !walk.periods[0].empty() && !walk.periods[1].empty();
}

bool reads_a_tensor(Expr root) {
  const std::vector<Parameter>& parameters = root.builder().graph().parameters();
  return std::ranges::any_of(post_order(root), [&](Expr x) {
    return ir::reads_parameter(x.op()) && parameters[static_cast<std::size_t>(x.imm())].type.is_tensor;
  });
}

bool is_of_pairs(Expr x) { return (x.uses() & passes::uses_pair) == passes::uses_pair; }

/// Takes a mask apart, through its chains of And and Or.
class ShapeFinder {
 public:
  explicit ShapeFinder(passes::Builder& builder) : is_global{builder.boolean(false), builder.boolean(false)} {}

  /// Nothing if a tensor helps to decide which keys go with which queries.
  std::optional<Expr> shape_of(Expr mask, int depth = 0) {
    constexpr int deepest = 3;
    Expr shape = mask.builder().boolean(true);
    for (const Expr condition : terms_of(mask, Op::And)) {
      if (!is_of_pairs(condition) && reads_a_tensor(condition)) continue;
      if (is_of_pairs(condition) && condition.op() == Op::Or && depth < deepest) {
        Expr any = mask.builder().boolean(false);
        for (const Expr choice : terms_of(condition, Op::Or)) {
          if (note_global_tokens(choice)) continue;
          const std::optional<Expr> part = shape_of(choice, depth + 1);
          if (!part) return std::nullopt;
          any = any || *part;
        }
        shape = shape && any;
      } else if (reads_a_tensor(condition)) {
        return std::nullopt;
      } else {
        shape = shape && condition;
      }
    }
    return shape;
  }

  std::array<Expr, 2> is_global;

 private:
  /// Whether one of an Or's choices holds only for some tokens of one side, and says nothing of the lattice.
  bool note_global_tokens(Expr choice) {
    if (takes_remainders(choice)) return false;
    const std::vector<Expr> conditions = terms_of(choice, Op::And);
    for (const passes::Side side : {passes::Side::Query, passes::Side::Key}) {
      std::optional<Expr> all;
      for (const Expr condition : conditions) {
        if (side_of(condition) == side) all = all ? *all && condition : condition;
      }
      Expr& known = is_global[static_cast<std::size_t>(side)];
      if (all) known = known || *all;
    }
    return std::ranges::any_of(conditions, [](Expr condition) { return side_of(condition).has_value(); });
  }
};

/// Spreads the conditions over the choices of those Ors that have remainders.
std::vector<Expr> alternatives_of(Expr shape) {
  constexpr std::size_t most = 8;
  std::vector<Expr> found{shape.builder().boolean(true)};
  for (const Expr condition : terms_of(shape, Op::And)) {
    std::vector<Expr> choices = terms_of(condition, Op::Or);
    if (!takes_remainders(condition) || choices.size() * found.size() > most) choices = {condition};
    std::vector<Expr> longer;
    for (const Expr earlier : found) {
      for (const Expr choice : choices) longer.push_back(earlier && choice);
    }
    found = std::move(longer);
  }
  return found;
}

}  // namespace

bool find_lattice(OrderForm& form) {
  passes::Builder builder(form.simple.graph);
  ShapeFinder finder(builder);
  const std::optional<Expr> shape = finder.shape_of(builder[form.simple.mask]);
  if (!shape || !takes_remainders(*shape)) return false;
  form.is_lattice = true;
  form.shape = shape->id();
  for (const Expr alternative : alternatives_of(*shape)) form.alternatives.push_back(alternative.id());
  for (const Expr x : post_order(*shape)) {
    if (x.op() == Op::Scalar) form.scalars.push_back(static_cast<std::size_t>(x.imm()));
  }
  if (std::ranges::any_of(finder.is_global, [](Expr x) { return !is_uniform(x); }))
    form.labels = {{apply(Op::ToInt, finder.is_global[0]).id(), apply(Op::ToInt, finder.is_global[1]).id()}};
  return true;
}

Periods periods_of(const OrderForm& form, const ir::Interpreter& values) {
  const DigitWalk walk(form.simple.graph, form.shape, [&](ir::Id id) { return values[id].integer; });
  Periods found{.lengths = {}, .origins = {walk.origins[0].value_or(0), walk.origins[1].value_or(0)}};
  std::ranges::set_intersection(walk.periods[0], walk.periods[1], std::back_inserter(found.lengths));
  std::erase(found.lengths, 1);
  return found;
}

}  // namespace maskl::schedule
