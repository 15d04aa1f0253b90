// The derivatives of a score, by one reverse sweep.
#pragma once

#include "compiler/passes/expr.hpp"
#include "compiler/passes/pipeline.hpp"

namespace maskl::passes {

/// A kernel holds each one's slope for a whole tile. More are an error.
inline constexpr std::size_t max_differentiated_reads = 256;

/// The results reuse the score's nodes, and are not simplified.
///
/// Kinks follow PyTorch. abs has slope 0 at 0. At a tie, min and max share the gradient evenly, as torch.minimum does,
/// unless one operand is a plain number, which makes it a clamp: then the other takes it all. What where, min or max
/// leaves unselected contributes exactly 0, even if its slope is NaN or infinite. Rounding to a narrower type has
/// slope 1.
Derivatives differentiate(Expr score, const ParameterSet& wanted);

}  // namespace maskl::passes
