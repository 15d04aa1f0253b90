// Intervals forget that two terms move together. This pass gathers such terms before the prover sees them.
#pragma once

#include "compiler/passes/expr.hpp"

namespace maskl::passes {

/// An equal expression in which each Int sum or comparison has one term for q and one for kv, beside those that mix
/// them. So `q - kv <= position[q]` becomes `(q - position[q]) - kv <= 0`, whose intervals are exact.
Expr separate(Expr root);

}  // namespace maskl::passes
