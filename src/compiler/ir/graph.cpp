#include "compiler/ir/graph.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>

#include "core/fail.hpp"

namespace maskl::ir {
namespace {

Uses uses_of(Var var) {
  switch (var) {
    case Var::B: return uses_b;
    case Var::H: return uses_h;
    case Var::Q:
    case Var::QFirst:
    case Var::QLast: return uses_q;
    case Var::Kv:
    case Var::KvFirst:
    case Var::KvLast: return uses_kv;
    case Var::Score: return uses_score;
    case Var::NumHeads:
    case Var::NumKvHeads: return 0;
    case Var::QOffset:
    case Var::KvOffset:
    case Var::QStart:
    case Var::KvStart:
    case Var::QLen:
    case Var::KvLen: break;
  }
  return uses_sequence;
}

/// The operands that a read takes, and what it gives.
struct ReadTyping {
  std::size_t operands;
  Type gives;
  /// Which operand, if any, has the type of an element. The others are Ints.
  std::size_t element_operand = std::numeric_limits<std::size_t>::max();
};

ReadTyping typing_of_read(Op op, std::size_t rank, Type element, std::size_t given) {
  switch (op) {
    case Op::Scalar:
    case Op::Load: return {rank, element};
    case Op::Len: return {std::min(given, rank - 1), Type::Int};
    case Op::Count: return {rank + 1, Type::Int, rank - 1};
    case Op::Segment: return {rank, Type::Int};
    case Op::In: return {rank, Type::Bool, rank - 1};
    case Op::BoxMin:
    case Op::BoxMax: return {2 * rank, Type::Int};
    case Op::AnyIn:
    case Op::AllIn: return {2 * rank, Type::Bool};
    default: fail(ErrorCode::internal, "'{}' reads no parameter", name_of(op));
  }
}

std::optional<Type> type_of_read(const Graph& graph, Op op, std::span<const Id> args, std::int64_t imm) {
  if (imm < 0 || imm >= std::ssize(graph.parameters())) return std::nullopt;
  const ParamType& parameter = graph.parameters()[static_cast<std::size_t>(imm)].type;
  const Type element = type_of(parameter);
  if ((op == Op::Scalar) != (parameter.rank == 0)) return std::nullopt;
  if (is_real(element) && (op == Op::Segment || op >= Op::BoxMin)) return std::nullopt;

  const ReadTyping typing = typing_of_read(op, static_cast<std::size_t>(parameter.rank), element, args.size());
  if (args.size() != typing.operands) return std::nullopt;
  for (std::size_t i = 0; i < args.size(); ++i) {
    if (graph[args[i]].type != (i == typing.element_operand ? element : Type::Int)) return std::nullopt;
  }
  return typing.gives;
}

std::optional<Type> infer_type(const Graph& graph, Op op, std::span<const Id> args, std::int64_t imm) {
  if (reads_parameter(op)) return type_of_read(graph, op, args, imm);
  if (args.empty()) return std::nullopt;
  const Type first = graph[args.front()].type;
  const Type last = graph[args.back()].type;
  if (op == Op::Select) {
    if (args.size() != 3 || first != Type::Bool || graph[args[1]].type != last) return std::nullopt;
    return last;
  }
  const OpInfo& info = info_of(op);
  if (std::ssize(args) != info.arity || first != last || (info.takes & only(first)) == 0) return std::nullopt;
  return info.gives.value_or(first);
}

}  // namespace

Type type_of(DType dtype) {
  switch (dtype) {
    case DType::boolean: return Type::Bool;
    case DType::u8:
    case DType::i8:
    case DType::i16:
    case DType::i32:
    case DType::i64: return Type::Int;
    case DType::f16:
    case DType::bf16:
    case DType::f32:
    case DType::e4m3:
    case DType::e5m2: return Type::Float;
    case DType::f64: return Type::Double;
  }
  fail(ErrorCode::argument, "{} is not a dtype", static_cast<int>(dtype));
}

Type type_of(const ParamType& type) {
  const Type element = type_of(type.dtype);
  return is_real(element) && type.rank == 0 && !type.is_tensor ? Type::Double : element;
}

double real_of(const Node& constant) {
  if (constant.type == Type::Double) return std::bit_cast<double>(constant.imm);
  return std::bit_cast<float>(static_cast<std::uint32_t>(constant.imm));
}

Datum datum_of(const Node& constant) {
  return is_real(constant.type) ? Datum{.real = real_of(constant)} : Datum{.integer = constant.imm};
}

Graph::Graph(std::vector<Parameter> parameters) : parameters_(std::move(parameters)) {}

Id Graph::boolean(bool value) { return intern({Op::Const, Type::Bool, 0, value ? 1 : 0, {}, 0}); }

Id Graph::integer(std::int64_t value) { return intern({Op::Const, Type::Int, 0, value, {}, 0}); }

Id Graph::real(float value) {
  // No program can tell one NaN from another, so they are one node.
  if (std::isnan(value)) value = std::numeric_limits<float>::quiet_NaN();
  return intern({Op::Const, Type::Float, 0, std::bit_cast<std::uint32_t>(value), {}, 0});
}

Id Graph::constant(Type type, Datum value) {
  if (type == Type::Float) return real(static_cast<float>(value.real));
  if (type == Type::Double) {
    if (std::isnan(value.real)) value.real = std::numeric_limits<double>::quiet_NaN();
    return intern({Op::Const, type, 0, std::bit_cast<std::int64_t>(value.real), {}, 0});
  }
  return type == Type::Int ? integer(value.integer) : boolean(value.integer != 0);
}

Id Graph::var(Var var) {
  return intern({Op::Var, var == Var::Score ? Type::Float : Type::Int, uses_of(var), static_cast<int>(var), {}, 0});
}

Id Graph::make(Op op, std::vector<Id> args, std::int64_t imm) {
  const std::optional<Type> type = infer_type(*this, op, args, imm);
  if (!type) fail(ErrorCode::internal, "the operands of '{}' are ill-typed", name_of(op));
  const Uses uses = reads_parameter(op) && op != Op::Scalar ? uses_memory : 0;
  return intern({op, *type, uses, imm, std::move(args), 0});
}

Id Graph::table_read(Op op, std::int64_t table, Type type, Uses uses, std::vector<Id> args, Range range) {
  if (!reads_table(op)) fail(ErrorCode::internal, "'{}' reads no table", name_of(op));
  return intern({op, type, static_cast<Uses>(uses | uses_memory), table, std::move(args), 0, range});
}

Id Graph::with_args(Id id, std::vector<Id> args) {
  const Node& node = (*this)[id];
  if (args == node.args) return id;
  if (reads_table(node.op)) return table_read(node.op, node.imm, node.type, node.uses, std::move(args), node.range);
  return make(node.op, std::move(args), node.imm);
}

Id Graph::intern(Node node) {
  std::int64_t hash = mix(static_cast<int>(node.op), static_cast<int>(node.type) << 8);
  if (reads_parameter(node.op)) {
    // By name, so that a mask keeps its form whichever parameters the score adds to the list.
    for (const char letter : parameters_[static_cast<std::size_t>(node.imm)].type.name) hash = mix(hash, letter);
  } else {
    hash = mix(hash, node.imm);
  }
  if (reads_table(node.op)) hash = mix(mix(hash, node.range.low), node.range.high);
  for (const Id arg : node.args) {
    node.uses |= (*this)[arg].uses;
    hash = mix(mix(hash, 1), static_cast<std::int64_t>((*this)[arg].hash));
  }
  node.hash = static_cast<std::uint64_t>(hash);

  const auto [first, last] = by_hash_.equal_range(node.hash);
  for (auto entry = first; entry != last; ++entry) {
    const Node& old = (*this)[entry->second];
    if (old.op == node.op && old.type == node.type && old.uses == node.uses && old.imm == node.imm &&
        old.args == node.args && old.range == node.range) {
      return entry->second;
    }
  }
  const auto id = static_cast<Id>(nodes_.size());
  by_hash_.emplace(node.hash, id);
  nodes_.push_back(std::move(node));
  return id;
}

std::vector<Id> Graph::post_order(std::span<const Id> roots) const {
  struct Visit {
    Id id;
    std::size_t next_arg;
  };
  std::vector<Id> order;
  std::vector<Visit> path;
  std::vector<bool> seen(nodes_.size());
  const auto enter = [&](Id id) {
    if (seen[index_of(id)]) return;
    seen[index_of(id)] = true;
    path.push_back({id, 0});
  };
  for (const Id root : roots) {
    enter(root);
    while (!path.empty()) {
      Visit& visit = path.back();
      const std::vector<Id>& args = (*this)[visit.id].args;
      if (visit.next_arg < args.size()) {
        enter(args[visit.next_arg++]);
      } else {
        order.push_back(visit.id);
        path.pop_back();
      }
    }
  }
  return order;
}

}  // namespace maskl::ir
