// The prover: rewrites a mask into predicates that decide whole tiles.
#pragma once

#include "compiler/passes/expr.hpp"
#include "compiler/passes/pipeline.hpp"

namespace maskl::passes {

/// The mask reads no table yet, and the result may still hold Counts. Its size is linear in the mask's.
TileBounds bound_tiles(Expr mask);

}  // namespace maskl::passes
