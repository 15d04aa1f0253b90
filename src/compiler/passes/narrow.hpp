// Back ends compute an Int in 32 bits when its range and its operands' ranges fit. This pass makes more of them fit.
#pragma once

#include "compiler/passes/expr.hpp"

namespace maskl::passes {

/// Where a 32-bit value that varies with kv meets a 64-bit one that does not, clamps the wide one first, so that the
/// 64-bit work is done once for a row. The result is exactly equal.
Expr narrow(Expr root);

}  // namespace maskl::passes
