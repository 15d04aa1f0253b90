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
constexpr double int_edge = 0x1p63;

bool converts_exactly(const ir::Node& node, Type type) {
  const std::int64_t limit = std::int64_t{1} << (type == Type::Float ? 24 : 53);
  return node.type != Type::Int || (node.op == Op::Const && node.imm >= -limit && node.imm <= limit);
}

/// The float is rounded to the int that compares alike. That fails only for NaN and past the range of ints.
Id compare_int_and_float(Graph& graph, Op op, Id x, Id y) {
  const bool float_first = is_real(graph[x].type);
  const Id real = float_first ? x : y;
  const auto constant = [&](double value) { return graph.constant(graph[real].type, {.real = value}); };
  const auto at_least = [&](double bound) { return graph.make(Op::Le, {constant(bound), real}); };
  const auto below = [&](double bound) { return graph.make(Op::Lt, {real, constant(bound)}); };

  const Id whole = graph.make((op == Op::Lt) == float_first ? Op::Floor : Op::Ceil, {real});
  (float_first ? x : y) = graph.make(Op::ToInt, {whole});
  const Id on_ints = graph.make(op, {x, y});
  if (op == Op::Le) return graph.make(Op::And, {on_ints, float_first ? below(int_edge) : at_least(-int_edge)});

  const Id not_too_low = at_least(-int_edge);
  const Id not_too_high = below(int_edge);
  const Id within = graph.make(Op::And, {on_ints, graph.make(Op::And, {not_too_low, not_too_high})});
  if (op == Op::Eq) return graph.make(Op::And, {within, graph.make(Op::Eq, {whole, real})});
  return graph.make(Op::Or, {within, float_first ? below(-int_edge) : at_least(int_edge)});
}

Id compare_by(Graph& graph, Op op, Id x, Id y) {
  Type type = std::max(graph[x].type, graph[y].type);
  if (type == Type::Bool && op != Op::Eq && op != Op::Ne) type = Type::Int;
  if (!is_real(type) || (converts_exactly(graph[x], type) && converts_exactly(graph[y], type))) {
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
  if (type == Type::Int) return graph.make(Op::ToInt, {x});
  const Op op = type == Type::Float ? Op::ToFloat : Op::ToDouble;
  if (graph[x].op != Op::Const) return graph.make(op, {x});
  return graph.constant(type, ir::apply(op, from, ir::datum_of(graph[x]), {}));
}

Id rounded(Graph& graph, Id x, Format format) {
  x = convert(graph, x, Type::Float);
  if (format != Format::Bf16 && format != Format::F16) return x;
  const Op op = format == Format::Bf16 ? Op::Bf16 : Op::F16;
  const DType dtype = format == Format::Bf16 ? DType::bf16 : DType::f16;
  const ir::Node& node = graph[x];
  if (node.op == Op::Const) return graph.constant(Type::Float, ir::apply(op, Type::Float, ir::datum_of(node), {}));
  const bool is_element = ir::reads_parameter(node.op) && graph.parameters()[node.imm].type.dtype == dtype;
  return is_element || node.op == op ? x : graph.make(op, {x});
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
