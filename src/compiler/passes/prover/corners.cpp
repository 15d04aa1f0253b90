#include "compiler/passes/prover/corners.hpp"

#include <bit>
#include <limits>

#include "compiler/passes/simplify.hpp"

namespace maskl::passes {
namespace {

ir::Id by_corners(ir::Graph& graph, const TileBounds& bounds, ir::Id bound) {
  using ir::Op;
  Builder builder(graph);
  const auto widest = [&](Expr /*original*/, Expr x) {
    if (x.op() == Op::AnyIn || x.op() == Op::AllIn) return builder.boolean(x.op() == Op::AnyIn);
    if (x.op() == Op::BoxMin || x.op() == Op::BoxMax) {
      return builder.integer(x.op() == Op::BoxMin ? ir::least_int : ir::greatest_int);
    }
    if (x.op() != Op::Summary) return x;
    if (x.type() != ir::Type::Int) {
      return builder[graph.constant(x.type(), {.real = std::numeric_limits<double>::quiet_NaN()})];
    }
    const Range range = x.range();
    const Summary::Reduce how = bounds.summaries[static_cast<std::size_t>(x.imm())].reduce;
    if (how != Summary::Reduce::BitOr) return builder.integer(how == Summary::Reduce::Min ? range.low : range.high);
    const std::uint64_t all_bits = std::bit_ceil(static_cast<std::uint64_t>(range.high) + 1) - 1;
    return builder.integer(range.low < 0 ? -1 : static_cast<std::int64_t>(all_bits));
  };
  return simplify(graph, rewrite(builder[bound], widest).id());
}

}  // namespace

ir::Id may_keep_by_corners(ir::Graph& graph, const TileBounds& bounds) {
  return by_corners(graph, bounds, bounds.may_keep);
}

ir::Id must_keep_by_corners(ir::Graph& graph, const TileBounds& bounds) {
  return by_corners(graph, bounds, bounds.must_keep);
}

}  // namespace maskl::passes
