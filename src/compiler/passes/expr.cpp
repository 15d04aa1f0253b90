#include "compiler/passes/expr.hpp"

#include <algorithm>
#include <optional>
#include <unordered_map>

namespace maskl::passes {
namespace {

using ir::Op;

bool is(Expr x, std::int64_t value) { return !is_real(x.type()) && x.range() == Range{value, value}; }

/// The lesser and the greater of two Ints or Bools, if their ranges tell.
std::optional<Expr> extreme(bool greater, Expr x, Expr y) {
  if (x.same(y)) return x;
  if (is_real(x.type())) return std::nullopt;
  if (x.range().high <= y.range().low) return greater ? y : x;
  if (y.range().high <= x.range().low) return greater ? x : y;
  return std::nullopt;
}

std::optional<Expr> fold_binary(Op op, Expr x, Expr y) {
  const bool equal_ints = x.same(y) && !is_real(x.type());
  switch (op) {
    case Op::Add:
    case Op::BitOr:
      if (is(x, 0)) return y;
      [[fallthrough]];
    case Op::Sub:
      if (is(y, 0)) return x;
      [[fallthrough]];
    case Op::BitXor:
      if (equal_ints && (op == Op::Sub || op == Op::BitXor)) return x.builder().integer(0);
      return std::nullopt;
    case Op::And:
    case Op::Min: return extreme(false, x, y);
    case Op::Or:
    case Op::Max: return extreme(true, x, y);
    case Op::Le:
    case Op::Eq: return equal_ints ? std::optional(x.builder().boolean(true)) : std::nullopt;
    default: return std::nullopt;
  }
}

std::optional<Expr> fold(Op op, const std::vector<Expr>& operands) {
  if (op == Op::Select) {
    if (is(operands[0], 1) || operands[1].same(operands[2])) return operands[1];
    if (is(operands[0], 0)) return operands[2];
  }
  if (op == Op::Not && operands[0].op() == Op::Not) return operands[0].operand(0);
  return operands.size() == 2 ? fold_binary(op, operands[0], operands[1]) : std::nullopt;
}

}  // namespace

const ir::Node& Expr::node() const { return builder_->graph()[id_]; }

Range Expr::range() const { return builder_->range(id_); }

Expr Expr::like(double value) const { return {*builder_, builder_->graph().constant(type(), {.real = value})}; }

std::vector<Expr> Expr::operands() const {
  std::vector<Expr> result;
  for (const ir::Id id : node().args) result.emplace_back(*builder_, id);
  return result;
}

Expr Builder::make(Op op, const std::vector<Expr>& operands, std::int64_t imm) {
  if (const std::optional<Expr> folded = fold(op, operands)) return *folded;
  std::vector<ir::Id> ids;
  ids.reserve(operands.size());
  for (const Expr operand : operands) ids.push_back(operand.id());

  const Expr made(*this, graph_->make(op, std::move(ids), imm));
  const Range values = made.range();
  if (!values.is_point()) return made;
  return made.type() == ir::Type::Bool ? boolean(values.low != 0) : integer(values.low);
}

std::vector<Expr> post_order(const std::vector<Expr>& roots) {
  Builder& builder = roots.front().builder();
  std::vector<ir::Id> ids(roots.size());
  std::ranges::transform(roots, ids.begin(), &Expr::id);
  std::vector<Expr> result;
  for (const ir::Id id : builder.graph().post_order(ids)) result.emplace_back(builder, id);
  return result;
}

Expr rewrite(Expr root, const std::function<Expr(Expr, Expr)>& replace) {
  Builder& builder = root.builder();
  std::unordered_map<ir::Id, ir::Id> replaced;
  for (const Expr original : post_order(root)) {
    std::vector<ir::Id> args = original.node().args;
    for (ir::Id& arg : args) arg = replaced.at(arg);
    const bool changed = args != original.node().args;
    const Expr rebuilt = changed ? builder[builder.graph().with_args(original.id(), std::move(args))] : original;
    replaced.emplace(original.id(), replace(original, rebuilt).id());
  }
  return builder[replaced.at(root.id())];
}

}  // namespace maskl::passes
