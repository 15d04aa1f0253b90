#include "compiler/schedule/reorder.hpp"

#include <algorithm>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "compiler/passes/dependence.hpp"

namespace maskl::schedule {
namespace {

using abi::lattice_axes;
using ir::Op;
using ir::Var;
using passes::Expr;

/// In the order of box_arguments(). No text can spell them.
// clang-format off
constexpr std::array<std::string_view, box_parameters> names{
    "q.side0",  "q.boxes0",  "q.lead",  "q.len",  "q.offset",
    "kv.side0", "kv.boxes0", "kv.lead", "kv.len", "kv.offset",
    "box.side1", "box.boxes1", "box.side2", "box.boxes2",
    "box.dilation0", "box.dilation1", "box.dilation2", "box.shift0", "box.shift1", "box.shift2", "box.tokens"};
// clang-format on

constexpr ir::Range positions{-abi::position_limit, abi::position_limit - 1};
constexpr ir::Range counts{1, abi::position_limit};

Expr quotient(Expr x, Expr y) { return apply(Op::FloorDiv, x, y); }
Expr rest_of(Expr x, Expr y) { return apply(Op::Mod, x, y); }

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
  Substitution(const ir::Graph& from, ir::Graph& to)
      : from_(from), builder_(to), queries_(slot_of(Var::Q, "q.")), keys_(slot_of(Var::Kv, "kv.")) {}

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

  Expr parameter(const std::string& name, ir::Range range) {
    const auto index = std::ssize(from_.parameters()) + (std::ranges::find(names, name) - names.begin());
    return clamp(builder_.make(Op::Scalar, {}, index), range);
  }

  /// As abi::token_in(). Padding gets the position of some token, so that no read is out of range on its account.
  Slot slot_of(Var var, const std::string& own) {
    const auto of_axis = [&](const std::string& owner, const char* what, int a, ir::Range range) {
      return parameter(owner + what + std::to_string(a), range);
    };
    const auto shift_of = [&](int a) { return of_axis("box.", "shift", a, {0, ir::ilog2(abi::slot_alignment)}); };
    const auto count_of = [&](const char* what, int a) { return of_axis(a == 0 ? own : "box.", what, a, counts); };
    const Expr one = builder_.integer(1);
    const Expr slot = max(builder_.var(var), 0);
    const Expr lead = parameter(own + "lead", {0, abi::position_limit});
    const Expr len = parameter(own + "len", counts);
    const Expr offset = parameter(own + "offset", positions);

    Expr rest = slot;
    std::array<Expr, lattice_axes> index;
    for (int a = lattice_axes - 1; a >= 0; --a) {
      index[a] = rest & (apply(Op::Shl, one, shift_of(a)) - 1);
      rest = apply(Op::Shr, rest, shift_of(a));
    }
    for (int a = lattice_axes - 1; a >= 0; --a) {
      index[a] = index[a] + apply(Op::Shl, rest_of(rest, count_of("boxes", a)), shift_of(a));
      rest = quotient(rest, count_of("boxes", a));
    }
    Expr token = lead;
    Expr grid_tokens = one;
    Expr grid_slots = one;
    Expr is_inside = builder_.boolean(true);
    for (int a = lattice_axes - 1; a >= 0; --a) {
      const Expr dilation = of_axis("box.", "dilation", a, counts);
      const Expr coordinate = index[a] * dilation + rest_of(rest, dilation);
      rest = quotient(rest, dilation);
      is_inside = is_inside && coordinate < count_of("side", a);
      token = token + coordinate * grid_tokens;
      grid_tokens = grid_tokens * count_of("side", a);
      grid_slots = grid_slots * apply(Op::Shl, count_of("boxes", a), shift_of(a)) * dilation;
    }
    const Expr loose = slot - grid_slots;
    const Expr is_in_grid = slot < grid_slots;
    token = select(is_in_grid, token, select(loose < lead, loose, loose + grid_tokens));
    return {clamp(offset + max(min(token, len - 1), 0), positions), select(is_in_grid, is_inside, token < len), offset,
            len};
  }

  const ir::Graph& from_;
  passes::Builder builder_;
  Slot queries_, keys_;
  std::unordered_map<ir::Id, ir::Id> copies_;
};

}  // namespace

std::array<Value, box_parameters> box_arguments(const Boxes& boxes) {
  const auto& [q, kv] = boxes.sides;
  const auto& axes = q.axes;
  // clang-format off
  return {q.axes[0].side,  q.axes[0].boxes,  q.lead,  q.len,  boxes.offsets[0],
          kv.axes[0].side, kv.axes[0].boxes, kv.lead, kv.len, boxes.offsets[1],
          axes[1].side, axes[1].boxes, axes[2].side, axes[2].boxes,
          axes[0].dilation, axes[1].dilation, axes[2].dilation,
          axes[0].box_shift, axes[1].box_shift, axes[2].box_shift, boxes.tokens};
  // clang-format on
}

passes::Optimised reorder(const LatticeForm& form, const std::vector<std::string>* d_params) {
  ir::Graph given = form.simple.graph;
  passes::Builder builder(given);
  const ir::Id mask = rewrite(builder[form.simple.mask], [](Expr, Expr x) { return with_sides_apart(x); }).id();

  std::vector<Parameter> parameters = given.parameters();
  passes::PipelineOptions options{.fold_score_into_mask = false};
  if (d_params != nullptr) {
    passes::ParameterSet& wanted = options.backward.emplace();
    for (std::size_t i = 0; i < parameters.size(); ++i)
      wanted[i] = std::ranges::count(*d_params, parameters[i].type.name) > 0;
  }
  for (const std::string_view name : names) {
    parameters.push_back({.type = {.name = std::string(name)}, .in_mask = true, .in_score = true});
  }

  // It starts from the simplified mask, which is the same for all programs that share a plan.
  ir::Program program{.graph = ir::Graph(std::move(parameters))};
  Substitution substitution(given, program.graph);
  program.mask = substitution.copy_mask(mask);
  program.score = substitution.copy(form.simple.score);
  const ir::Id written_mask = substitution.copy_mask(form.written_mask);
  const ir::Id written_score = substitution.copy(form.written_score);
  passes::Optimised result = passes::optimise(program, options);
  result.written_mask = written_mask;
  result.written_score = written_score;
  return result;
}

int box_tokens(const ir::Graph& graph, std::span<const Value* const> arguments) {
  if (graph.parameters().empty() || graph.parameters().back().type.name != names.back()) return 0;
  return static_cast<int>(std::get<std::int64_t>(arguments.back()->held));
}

}  // namespace maskl::schedule
