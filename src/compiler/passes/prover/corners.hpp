#pragma once

#include "compiler/passes/expr.hpp"
#include "compiler/passes/pipeline.hpp"

namespace maskl::passes {

/// A looser may_keep that needs no pass over the tokens: it assumes the worst of every summary and box.
ir::Id may_keep_by_corners(ir::Graph& graph, const TileBounds& bounds);
/// The same for must_keep.
ir::Id must_keep_by_corners(ir::Graph& graph, const TileBounds& bounds);

}  // namespace maskl::passes
