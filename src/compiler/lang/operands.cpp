#include "compiler/lang/operands.hpp"

#include <string>

#include "compiler/lang/misreadings.hpp"
#include "compiler/lang/mixed_types.hpp"

namespace maskl::lang {

using ir::Id;
using ir::Op;
using ir::Type;

const Expr& Operands::expr(std::size_t i) const { return site_.operand(i); }

std::size_t Operands::rank_of(std::size_t parameter) const {
  return static_cast<std::size_t>(graph_.parameters()[parameter].type.rank);
}

void Operands::refuse_rank(Extent extent, std::size_t parameter, std::size_t indices, bool as_row) const {
  if (indices + (as_row ? 1 : 0) > Tensor::max_rank) {
    site_.fail(ErrorCode::type, extent, "a tensor has at most {} axes, but this needs more", Tensor::max_rank);
  }
  const bool inferred = (unbound_ & set_of(parameter)) != 0;
  const std::size_t rank = rank_of(parameter);
  const std::string kind = rank == 0 ? "a scalar" : "a tensor with " + counted(rank, "axis", "axes");
  site_.fail(inferred ? ErrorCode::type : ErrorCode::binding, extent, "'{}' is {} as {}, but here it has {}{}",
             graph_.parameters()[parameter].type.name, inferred ? "used elsewhere" : "bound", kind,
             counted(indices, "index", "indices"), as_row ? " and must be a row, which leaves out the last index" : "");
}

Operand Operands::value(std::size_t i) const {
  const Operand& item = items_[i];
  if (!item.parameter) return item;
  if (item.index_count != rank_of(*item.parameter))
    refuse_rank(expr(i).extent, *item.parameter, item.index_count, false);
  const auto indices = std::span(item.indices).first(item.index_count);
  return {graph_.make(indices.empty() ? Op::Scalar : Op::Load, {indices.begin(), indices.end()},
                      static_cast<std::int64_t>(*item.parameter)),
          Origin::Element};
}

bool Operands::is_condition(std::size_t i) const {
  const Origin origin = value(i).origin;
  return type(i) == Type::Bool || (type(i) == Type::Int && (origin == Origin::Element || origin == Origin::BitTest));
}

Id Operands::condition(std::size_t i) const {
  const Operand item = value(i);
  if (is_condition(i)) return convert(graph_, item.id, Type::Bool);

  const Extent extent = expr(i).extent;
  const std::string text = site_.quote(i);
  if (item.origin == Origin::Inverted || item.origin == Origin::InvertedElement) {
    site_.fail(ErrorCode::type, extent,
               "'~' of an int flips its bits, so it is no condition; write `!` to negate, or `({}) != 0` for bits",
               text);
  }
  if (item.origin == Origin::CombinedElements) {
    site_.fail(ErrorCode::type, extent,
               "'&', '|' and '^' of two ints combine their bits, so this is no condition; write `&&` or `||` to join "
               "conditions, or `({}) != 0` for bits",
               text);
  }
  if (expr(i).kind == Expr::Kind::Int)
    site_.fail(ErrorCode::type, extent, "a number is no condition; write `true` or `false`");
  const bool loose = !expr(i).parenthesised && expr(i).is_between(Expr::Kind::Choice, Expr::Kind::IfElse);
  site_.fail(ErrorCode::type, extent, "this {} is not a condition; compare it, as in `{} != 0`", ir::name_of(type(i)),
             loose ? "(" + text + ")" : text);
}

Id Operands::number(std::size_t i, Type type) const {
  const Operand item = value(i);
  if (item.square != nullptr) refuse_xor_as_power(*site_.program.tree, *item.square);
  return convert(graph_, item.id, type);
}

Id Operands::integer(std::size_t i) const {
  if (type(i) != Type::Float) return convert(graph_, value(i).id, Type::Int);

  const Expr& operand = expr(i);
  std::string advice = fmt::format("convert it, as in `int({})`", site_.quote(i));
  if (site_.expr.kind == Expr::Kind::FloorDiv) {
    advice += fmt::format(", or write `floor({} / {})`", site_.quote(0), site_.quote(1));
  }
  if (site_.expr.kind == Expr::Kind::BitXor) advice = "for a power write `**`, or else " + advice;
  if (operand.kind == Expr::Kind::Div) advice = "write `//` for `/`, or " + advice;
  if (operand.kind == Expr::Kind::Pow && !site_.tree.has_whole_exponent(operand)) {
    advice = fmt::format("'**' gives one unless its exponent is a literal, so for a power of two write `1 << {}`",
                         site_.tree.quote(site_.tree.operand(operand, 1)));
  }
  const bool is_index = site_.expr.kind == Expr::Kind::Index;
  site_.fail(ErrorCode::type, operand.extent, "{} needs an int, but this is a float; {}",
             is_index ? "an index" : fmt::format("'{}'", site_.symbol()), advice);
}

void Operands::require_fixed(std::size_t i, Id id, std::string_view role) const {
  if ((graph_[id].uses & (ir::uses_q | ir::uses_kv | ir::uses_score)) == 0) return;
  site_.fail(ErrorCode::type, expr(i).extent, "in '{}', {} must be free of q, kv and score", site_.symbol(), role);
}

RowOperand Operands::row(std::size_t i) const {
  const Operand& item = items_[i];
  if (!item.parameter) {
    site_.fail(ErrorCode::type, expr(i).extent,
               "this must be a row: a tensor with all but its last index given, such as `offsets` or `tok[b]`");
  }
  if (item.index_count + 1 != rank_of(*item.parameter)) {
    refuse_rank(expr(i).extent, *item.parameter, item.index_count, true);
  }
  const auto indices = std::span(item.indices).first(item.index_count);
  return {static_cast<std::int64_t>(*item.parameter),
          ir::type_of(graph_.parameters()[*item.parameter].type.dtype),
          {indices.begin(), indices.end()}};
}

Operand Operands::indexed() const {
  Operand tensor = items_.front();
  if (!tensor.parameter) site_.fail(ErrorCode::type, expr(0).extent, "this is not a tensor, so it cannot be indexed");
  const std::size_t count = tensor.index_count + size() - 1;
  if (count > rank_of(*tensor.parameter)) refuse_rank(site_.expr.extent, *tensor.parameter, count, false);
  for (std::size_t i = 1; i < size(); ++i) tensor.indices[tensor.index_count++] = integer(i);
  return tensor;
}

}  // namespace maskl::lang
