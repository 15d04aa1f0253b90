#include "compiler/lang/mixed_types.hpp"

#include <algorithm>
#include <utility>

namespace maskl::lang {
namespace {

using ir::Graph;
using ir::Id;
using ir::Op;
using ir::Type;

/// Ints lie in [-int_edge, int_edge).
constexpr float int_edge = 0x1p63F;

bool converts_exactly(const ir::Node& node) {
  constexpr std::int64_t limit = 1 << 24;
  return node.type != Type::Int || (node.op == Op::Const && node.imm >= -limit && node.imm <= limit);
}

/// The float is rounded to the int that compares alike. That fails only for NaN and past the range of ints.
Id compare_int_and_float(Graph& graph, Op op, Id x, Id y) {
  const bool float_first = graph[x].type == Type::Float;
  const Id real = float_first ? x : y;
  const auto at_least = [&](float bound) { return graph.make(Op::Le, {graph.real(bound), real}); };
  const auto below = [&](float bound) { return graph.make(Op::Lt, {real, graph.real(bound)}); };

  const Id rounded = graph.make((op == Op::Lt) == float_first ? Op::Floor : Op::Ceil, {real});
  (float_first ? x : y) = graph.make(Op::ToInt, {rounded});
  const Id on_ints = graph.make(op, {x, y});
  if (op == Op::Le) return graph.make(Op::And, {on_ints, float_first ? below(int_edge) : at_least(-int_edge)});

  const Id not_too_low = at_least(-int_edge);
  const Id not_too_high = below(int_edge);
  const Id within = graph.make(Op::And, {on_ints, graph.make(Op::And, {not_too_low, not_too_high})});
  if (op == Op::Eq) return graph.make(Op::And, {within, graph.make(Op::Eq, {rounded, real})});
  return graph.make(Op::Or, {within, float_first ? below(-int_edge) : at_least(int_edge)});
}

Id compare_by(Graph& graph, Op op, Id x, Id y) {
  Type type = std::max(graph[x].type, graph[y].type);
  if (type == Type::Bool && op != Op::Eq && op != Op::Ne) type = Type::Int;
  if (type != Type::Float || (converts_exactly(graph[x]) && converts_exactly(graph[y]))) {
    return graph.make(op, {convert(graph, x, type), convert(graph, y, type)});
  }
  if (op == Op::Ne) return graph.make(Op::Not, {compare_int_and_float(graph, Op::Eq, x, y)});
  return compare_int_and_float(graph, op, x, y);
}

}  // namespace

Id convert(Graph& graph, Id x, Type type) {
  const Type from = graph[x].type;
  if (from == type) return x;
  if (type == Type::Bool) return graph.make(Op::Ne, {x, graph.constant(from, {})});
  return graph.make(type == Type::Int ? Op::ToInt : Op::ToFloat, {x});
}

Id compare(Graph& graph, Relation relation, Id x, Id y) {
  if (relation == Relation::Greater || relation == Relation::GreaterEqual) std::swap(x, y);
  switch (relation) {
    case Relation::Less:
    case Relation::Greater: return compare_by(graph, Op::Lt, x, y);
    case Relation::LessEqual:
    case Relation::GreaterEqual: return compare_by(graph, Op::Le, x, y);
    default: return compare_by(graph, relation == Relation::Equal ? Op::Eq : Op::Ne, x, y);
  }
}

}  // namespace maskl::lang
