#include "compiler/schedule/lattice.hpp"

#include <algorithm>
#include <bit>
#include <functional>
#include <iterator>
#include <set>
#include <unordered_map>

#include "compiler/passes/dependence.hpp"
#include "compiler/passes/simplified.hpp"

namespace maskl::schedule {
namespace {

using ir::Op;
using passes::Expr;

/// The host evaluates a mask some thousand times to choose a box.
constexpr std::size_t most_nodes = 400;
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

/// Spares most programs a second simplification.
bool is_short_and_divides(const passes::Optimised& program) {
  std::vector<ir::Id> roots{program.mask.value};
  for (const passes::TokenTable& table : program.mask.tokens) roots.push_back(table.value);
  const std::vector<ir::Id> nodes = program.graph.post_order(roots);
  return nodes.size() <= most_nodes && std::ranges::any_of(nodes, [&](ir::Id id) {
           const ir::Node& node = program.graph[id];
           return (node.uses & ir::uses_kv) != 0 &&
                  (node.op == Op::Mod || node.op == Op::BitAnd || node.op == Op::FloorDiv || node.op == Op::Shr);
         });
}

bool reads_a_tensor(Expr root) {
  const std::vector<Parameter>& parameters = root.builder().graph().parameters();
  return std::ranges::any_of(post_order(root), [&](Expr x) {
    return ir::reads_parameter(x.op()) && parameters[static_cast<std::size_t>(x.imm())].type.is_tensor;
  });
}

/// Nothing if a tensor helps to decide which keys go with which queries.
std::optional<Expr> without_tensors(Expr mask) {
  Expr kept = mask.builder().boolean(true);
  std::set<ir::Id> seen;
  for (std::vector<Expr> pending{mask}; !pending.empty();) {
    const Expr x = pending.back();
    pending.pop_back();
    if (!seen.insert(x.id()).second) continue;
    if (!reads_a_tensor(x)) {
      kept = kept && x;
    } else if (x.op() == Op::And) {
      pending.insert(pending.end(), {x.operand(0), x.operand(1)});
    } else if ((x.uses() & passes::uses_pair) == passes::uses_pair) {
      return std::nullopt;
    }
  }
  return kept;
}

}  // namespace

std::optional<LatticeForm> lattice_of(const passes::Optimised& program) {
  if (!is_short_and_divides(program)) return std::nullopt;
  LatticeForm form{.simple = passes::simplified({program.graph, program.written_mask, program.written_score}),
                   .written_mask = program.written_mask,
                   .written_score = program.written_score,
                   .scalars = {}};
  passes::Builder builder(form.simple.graph);
  const std::optional<Expr> shape = without_tensors(builder[form.simple.mask]);
  if (!shape) return std::nullopt;
  form.shape = shape->id();
  // Any divisor will do to learn whether there are remainders.
  const DigitWalk walk(form.simple.graph, form.shape, [](ir::Id) { return 2; });
  if (walk.periods[0].empty() || walk.periods[1].empty()) return std::nullopt;
  for (const Expr x : post_order(*shape)) {
    if (x.op() == Op::Scalar) form.scalars.push_back(static_cast<std::size_t>(x.imm()));
  }
  return form;
}

Periods periods_of(const LatticeForm& form, const ir::Interpreter& values) {
  const DigitWalk walk(form.simple.graph, form.shape, [&](ir::Id id) { return values[id].integer; });
  Periods found{.lengths = {}, .origins = {walk.origins[0].value_or(0), walk.origins[1].value_or(0)}};
  std::ranges::set_intersection(walk.periods[0], walk.periods[1], std::back_inserter(found.lengths));
  std::erase(found.lengths, 1);
  return found;
}

}  // namespace maskl::schedule
