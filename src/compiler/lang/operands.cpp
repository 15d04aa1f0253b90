#include "compiler/lang/operands.hpp"

#include <algorithm>
#include <numeric>
#include <string>
#include <utility>

#include "compiler/ir/indices.hpp"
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

Typing Operands::typing_of(std::size_t parameter) const {
  const ParamType& given = graph_.parameters()[parameter].type;
  const Type type = ir::type_of(given);
  if (type == Type::Double && given.rank == 0 && !given.is_tensor) return {type, Format::Number};
  if (given.dtype == DType::bf16) return {type, Format::Bf16};
  return {type, given.dtype == DType::f16 ? Format::F16 : Format::Own};
}

void Operands::refuse_rank(Extent extent, std::size_t parameter, std::size_t indices, bool as_row) const {
  if (indices + (as_row ? 1 : 0) > Tensor::max_rank) {
    site_.fail(ErrorCode::type, extent, "a tensor has at most {} axes, but this needs more", Tensor::max_rank);
  }
  const bool inferred = (context_.unbound & set_of(parameter)) != 0;
  const std::size_t rank = rank_of(parameter);
  const std::string kind = rank == 0 ? "a scalar" : "a tensor with " + counted(rank, "axis", "axes");
  site_.fail(inferred ? ErrorCode::type : ErrorCode::binding, extent, "'{}' is {} as {}, but here it has {}{}",
             graph_.parameters()[parameter].type.name, inferred ? "used elsewhere" : "bound", kind,
             counted(indices, "index", "indices"), as_row ? " and must be a row, which leaves out the last index" : "");
}

Operand Operands::value(std::size_t i) const {
  const Operand& item = items_[i];
  if (!item.parameter) return item;
  const std::size_t parameter = *item.parameter;
  std::vector<Id> indices(item.indices.begin(), item.indices.begin() + static_cast<std::ptrdiff_t>(item.index_count));
  const auto is_over_rows = [&](Id index) { return (graph_[index].uses & ir::uses_entry) != 0; };
  if (context_.entry && indices.size() + 1 == rank_of(parameter) && std::ranges::none_of(indices, is_over_rows)) {
    indices.push_back(*context_.entry);
  }
  if (indices.size() != rank_of(parameter)) refuse_rank(expr(i).extent, parameter, item.index_count, false);
  const Op op = indices.empty() ? Op::Scalar : Op::Load;
  return {graph_.make(op, std::move(indices), static_cast<std::int64_t>(parameter)), typing_of(parameter).format,
          Origin::Element};
}

bool Operands::is_number(std::size_t i) const {
  const Operand item = value(i);
  return item.format == Format::Number || (!is_real(graph_[item.id].type) && graph_[item.id].uses == 0);
}

Typing Operands::typing(std::span<const std::size_t> among, Type least) const {
  Type widest = Type::Bool;
  std::optional<Format> format;
  for (const std::size_t i : among) {
    const Operand item = value(i);
    const Type type = graph_[item.id].type;
    if (item.format == Format::Number) least = Type::Double;
    if (item.format != Format::Number) widest = std::max(widest, type);
    if (is_number(i) && graph_[item.id].uses == 0) continue;
    format = format.value_or(item.format) == item.format ? item.format : Format::Own;
  }
  if (is_real(widest)) return {widest, format.value_or(Format::Own)};
  return {std::max(widest, least), is_real(least) ? Format::Number : Format::Own};
}

Typing Operands::typing(Type least) const {
  std::vector<std::size_t> all(size());
  std::iota(all.begin(), all.end(), 0);
  return typing(all, least);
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
  site_.fail(ErrorCode::type, extent, "this {} is not a condition; compare it, as in `{} != 0`",
             is_real(type(i)) ? "float" : "int", loose ? "(" + text + ")" : text);
}

Id Operands::number(std::size_t i, Type type) const {
  const Operand item = value(i);
  if (item.square != nullptr) refuse_xor_as_power(*site_.program.tree, *item.square);
  return converted(i, type);
}

Id Operands::converted(std::size_t i, Type type) const {
  const Operand item = value(i);
  if (item.format == Format::Number && type == Type::Float) return context_.narrower.narrowed(item.id);
  return convert(graph_, item.id, type);
}

Id Operands::integer(std::size_t i) const {
  if (!is_real(type(i))) return convert(graph_, value(i).id, Type::Int);

  const Expr& operand = expr(i);
  std::string advice = fmt::format("convert it, as in `int({})`", site_.quote(i));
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
  return {static_cast<std::int64_t>(*item.parameter), typing_of(*item.parameter), {indices.begin(), indices.end()}};
}

Operand Operands::indexed() const {
  Operand tensor = items_.front();
  if (!tensor.parameter) site_.fail(ErrorCode::type, expr(0).extent, "this is not a tensor, so it cannot be indexed");
  const std::size_t count = tensor.index_count + size() - 1;
  if (count > rank_of(*tensor.parameter)) refuse_rank(site_.expr.extent, *tensor.parameter, count, false);
  for (std::size_t i = 1; i < size(); ++i) {
    const std::size_t axis = tensor.index_count++;
    tensor.indices[axis] = ir::broadcast_index(graph_, static_cast<std::int64_t>(*tensor.parameter), axis, integer(i));
  }
  return tensor;
}

}  // namespace maskl::lang
