// Builds IR with ordinary operators, and folds what ranges decide.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "compiler/ir/graph.hpp"
#include "compiler/passes/ranges.hpp"

namespace maskl::passes {

class Builder;

/// A node and the builder that extends its graph. The operators below make nodes; `same` compares them.
class Expr {
 public:
  Expr() = default;
  Expr(Builder& builder, ir::Id id) : builder_(&builder), id_(id) {}

  Builder& builder() const { return *builder_; }
  ir::Id id() const { return id_; }
  bool same(Expr other) const { return id_ == other.id_; }

  ir::Op op() const { return node().op; }
  ir::Type type() const { return node().type; }
  ir::Uses uses() const { return node().uses; }
  std::int64_t imm() const { return node().imm; }
  Expr operand(std::size_t index) const { return {*builder_, node().args[index]}; }
  std::vector<Expr> operands() const;
  Range range() const;
  /// A constant of the same real type.
  Expr like(double value) const;

  /// Valid until the next node is made.
  const ir::Node& node() const;

 private:
  Builder* builder_ = nullptr;
  ir::Id id_{};
};

class Builder {
 public:
  explicit Builder(ir::Graph& graph) : graph_(&graph), ranges_(graph) {}

  ir::Graph& graph() const { return *graph_; }
  Range range(ir::Id id) { return ranges_[id]; }

  Expr operator[](ir::Id id) { return {*this, id}; }
  Expr boolean(bool value) { return {*this, graph_->boolean(value)}; }
  Expr integer(std::int64_t value) { return {*this, graph_->integer(value)}; }
  Expr real(float value) { return {*this, graph_->real(value)}; }
  Expr var(ir::Var var) { return {*this, graph_->var(var)}; }
  Expr make(ir::Op op, const std::vector<Expr>& operands, std::int64_t imm = 0);

 private:
  ir::Graph* graph_;
  Ranges ranges_;
};

/// The nodes that the roots need, operands first.
std::vector<Expr> post_order(const std::vector<Expr>& roots);
inline std::vector<Expr> post_order(Expr root) { return post_order(std::vector{root}); }

/// Rebuilds `root` from the leaves up. `replace` sees each node as it was, and then over its replaced operands.
Expr rewrite(Expr root, const std::function<Expr(Expr original, Expr rebuilt)>& replace);

inline Expr apply(ir::Op op, Expr x) { return x.builder().make(op, {x}); }
inline Expr apply(ir::Op op, Expr x, Expr y) { return x.builder().make(op, {x, y}); }
inline Expr apply(ir::Op op, Expr x, std::int64_t y) { return apply(op, x, x.builder().integer(y)); }

// A right operand is an Expr or an int.
inline Expr operator+(Expr x, auto y) { return apply(ir::Op::Add, x, y); }
inline Expr operator-(Expr x, auto y) { return apply(ir::Op::Sub, x, y); }
inline Expr operator*(Expr x, auto y) { return apply(ir::Op::Mul, x, y); }
inline Expr operator&(Expr x, auto y) { return apply(ir::Op::BitAnd, x, y); }
inline Expr operator|(Expr x, auto y) { return apply(ir::Op::BitOr, x, y); }
inline Expr operator^(Expr x, auto y) { return apply(ir::Op::BitXor, x, y); }
inline Expr operator<(Expr x, auto y) { return apply(ir::Op::Lt, x, y); }
inline Expr operator<=(Expr x, auto y) { return apply(ir::Op::Le, x, y); }
inline Expr operator>(Expr x, Expr y) { return y < x; }
inline Expr operator>=(Expr x, Expr y) { return y <= x; }
inline Expr operator>(Expr x, std::int64_t y) { return x.builder().integer(y) < x; }
inline Expr operator>=(Expr x, std::int64_t y) { return x.builder().integer(y) <= x; }
inline Expr equal(Expr x, auto y) { return apply(ir::Op::Eq, x, y); }
inline Expr min(Expr x, auto y) { return apply(ir::Op::Min, x, y); }
inline Expr max(Expr x, auto y) { return apply(ir::Op::Max, x, y); }

inline Expr operator-(Expr x) { return apply(ir::Op::Neg, x); }
inline Expr operator~(Expr x) { return apply(ir::Op::BitNot, x); }
inline Expr operator!(Expr x) { return apply(ir::Op::Not, x); }
inline Expr operator&&(Expr x, Expr y) { return apply(ir::Op::And, x, y); }
inline Expr operator||(Expr x, Expr y) { return apply(ir::Op::Or, x, y); }
inline Expr select(Expr condition, Expr x, Expr y) { return x.builder().make(ir::Op::Select, {condition, x, y}); }
inline Expr clamp(Expr x, Range to) { return min(max(x, to.low), to.high); }

}  // namespace maskl::passes
