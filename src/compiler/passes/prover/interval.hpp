// Interval arithmetic whose ends are IR, to be evaluated once for each tile.
#pragma once

#include <optional>
#include <span>

#include "compiler/passes/expr.hpp"

namespace maskl::passes {

/// Holds a value at every pair of a tile. For a Bool, `low` says that it must be true and `high` that it may be.
struct Interval {
  Expr low;
  Expr high;
  /// A Bool, false where a real's ends say nothing and it may be NaN. Always true for the other types.
  Expr known;

  /// Its two ends are one expression.
  bool is_point() const { return low.same(high); }
};

Interval between(Expr low, Expr high);
/// Between two reals, which is unknown where `known` is false or either end is NaN.
Interval between(Expr low, Expr high, Expr known);
Interval exactly(Expr x);
/// All that the type and the range of x allow.
Interval anything_like(Expr x);
/// `inner` where the Bool `holds` is true, and anything_like(x) elsewhere, for an Int or a Bool x.
Interval provided(Expr holds, const Interval& inner, Expr x);

/// Through an operator that never falls as its operand rises.
Interval rising(ir::Op op, const Interval& x);
/// Through an operator that is monotone in each operand while the other is fixed.
Interval over_corners(ir::Op op, const Interval& x, const Interval& y);
/// Add, Sub and Abs, where nothing wraps or gives NaN.
Interval sum(ir::Op op, const Interval& x, const Interval& y);
Interval magnitude(const Interval& x);

/// The interval of x from those of its operands, or nothing if no rule sees through its operator.
std::optional<Interval> bound_operator(Expr x, std::span<const Interval> operands);
/// The same for the operators that take and give Ints, and those that take and give reals.
std::optional<Interval> bound_int_operator(Expr x, std::span<const Interval> operands);
std::optional<Interval> bound_float_operator(Expr x, std::span<const Interval> operands);

/// For any operator: exact on tiles over which its Int operands are constant.
Interval bound_where_constant(Expr x, std::span<const Interval> operands);

/// Whether x is `y & (2^n - 1)`, which is a remainder.
bool keeps_low_bits(Expr x);

}  // namespace maskl::passes
