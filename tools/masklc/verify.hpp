#pragma once

#include "problem.hpp"

namespace masklc {

struct Operands {
  Array q, k, v;
};

/// Compares a result with the float64 reference, on every row if that is quick and otherwise on a sample from each
/// sequence and head. Adds the errors to the report, which fails if they pass the dtype's accuracy bound.
void verify(const Problem& problem, const Operands& operands, const Array& out, const Array& lse, Report& report);

}  // namespace masklc
