#include "compiler/lang/real_operators.hpp"

#include "compiler/lang/mixed_types.hpp"

namespace maskl::lang {
namespace {

using ir::Graph;
using ir::Id;
using ir::Op;

Id constant_like(Graph& graph, Id x, double value) { return graph.constant(graph[x].type, {.real = value}); }

/// Whether truncating and flooring differ: fmod left something over, whose sign is not the divisor's.
Id overshoots(Graph& graph, Id rest, Id divisor) {
  const Id zero = constant_like(graph, rest, 0);
  const Id signs_differ = graph.make(Op::Ne, {graph.make(Op::Lt, {rest, zero}), graph.make(Op::Lt, {divisor, zero})});
  return graph.make(Op::And, {graph.make(Op::Ne, {rest, zero}), signs_differ});
}

}  // namespace

// floor(x / y) is wrong where the quotient rounds up to a whole number, as in 8 // 1.6, which is 4.
Id real_floor_div(Graph& graph, Id x, Id y) {
  const Id zero = constant_like(graph, x, 0);
  const Id rest = graph.make(Op::Fmod, {x, y});
  const Id truncated = graph.make(Op::Div, {graph.make(Op::Sub, {x, rest}), y});
  const Id nearly = graph.make(Op::Sub, {truncated, convert(graph, overshoots(graph, rest, y), graph[x].type)});
  const Id below = graph.make(Op::Floor, {nearly});
  const Id is_nearer_above = graph.make(Op::Lt, {constant_like(graph, x, 0.5), graph.make(Op::Sub, {nearly, below})});
  const Id whole = graph.make(Op::Add, {below, convert(graph, is_nearer_above, graph[x].type)});
  // The plain quotient gives a zero its sign, and is the answer for a divisor of zero.
  const Id ratio = graph.make(Op::Div, {x, y});
  const Id signed_zero = graph.make(Op::Mul, {graph.make(Op::Sign, {ratio}), zero});
  const Id result = graph.make(Op::Select, {graph.make(Op::Eq, {nearly, zero}), signed_zero, whole});
  return graph.make(Op::Select, {graph.make(Op::Eq, {y, zero}), graph.make(Op::Floor, {ratio}), result});
}

Id real_mod(Graph& graph, Id x, Id y) {
  const Id rest = graph.make(Op::Fmod, {x, y});
  return graph.make(Op::Select, {overshoots(graph, rest, y), graph.make(Op::Add, {rest, y}), rest});
}

Id with_clamp_gradient(Graph& graph, Id clamped, Id x, Id low, Id high) {
  const Id raised = graph.make(Op::Select, {graph.make(Op::Lt, {low, high}), low, constant_like(graph, x, 0)});
  const Id unless_lowered = graph.make(Op::Select, {graph.make(Op::Lt, {x, low}), raised, x});
  const Id is_lowered = graph.make(Op::Or, {graph.make(Op::Lt, {high, x}), graph.make(Op::Lt, {high, low})});
  return graph.make(Op::WithGradient, {clamped, graph.make(Op::Select, {is_lowered, high, unless_lowered})});
}

Id with_shared_gradient(Graph& graph, Id extreme, std::span<const Id> entries) {
  const Id zero = constant_like(graph, extreme, 0);
  Id total = zero;
  Id ties = graph.integer(0);
  for (const Id entry : entries) {
    const Id is_tied = graph.make(Op::Eq, {entry, extreme});
    total = graph.make(Op::Add, {total, graph.make(Op::Select, {is_tied, entry, zero})});
    ties = graph.make(Op::Add, {ties, graph.make(Op::ToInt, {is_tied})});
  }
  return graph.make(Op::WithGradient, {extreme, graph.make(Op::Div, {total, convert(graph, ties, graph[zero].type)})});
}

}  // namespace maskl::lang
