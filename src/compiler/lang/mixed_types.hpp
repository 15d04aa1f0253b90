// The IR's operators take operands of one type. These build the language's conversions and comparisons from them.
#pragma once

#include "compiler/ir/graph.hpp"
#include "compiler/lang/syntax.hpp"

namespace maskl::lang {

/// As bool(x), int(x) and float(x) do.
ir::Id convert(ir::Graph& graph, ir::Id x, ir::Type type);

/// Exact, whatever the two types.
ir::Id compare(ir::Graph& graph, Relation relation, ir::Id x, ir::Id y);

}  // namespace maskl::lang
