#pragma once

#include "gradients.hpp"

namespace masklc {

struct Operands {
  Array q, k, v;
};

/// Compares a result with the float64 reference, on every row if that is quick and otherwise on a sample from each
/// sequence and head. Adds the errors to the report, which fails if they pass the dtype's accuracy bound.
void verify(const Problem& problem, const Operands& operands, const Array& out, const Array& lse, Report& report);

/// Gradients are linear in d_out. So if the reference cannot afford every row, this zeroes all but a sample.
void keep_only_verified_rows(const Problem& problem, const Array& d_out);
/// As verify, with twice the bound, for each head's dq, dk and dv and for each parameter's gradient.
void verify_gradients(const Problem& problem, const Operands& operands, const maskl::Outputs& outputs,
                      const Gradients& gradients, Report& report);

}  // namespace masklc
