// Gradients of tables in the tables' own dtypes.
#pragma once

#include <algorithm>
#include <cmath>

#include "attention/harness/gradients.hpp"

namespace maskl::test {

/// As poisoned_gradients(), which gives f32.
inline Gradients poisoned_narrow_gradients(Arena& arena, const Inputs& inputs, const std::vector<std::string>& names) {
  Gradients gradients = poisoned_gradients(arena, inputs, names);
  for (Param& gradient : gradients.d_params) {
    const auto& table = std::get<Tensor>(std::ranges::find(inputs.params, gradient.name, &Param::name)->value.held);
    if (table.dtype == DType::f64) continue;
    gradient.value = arena.filled(table.dtype, {table.shape.begin(), table.shape.begin() + table.rank}, NAN);
  }
  return gradients;
}

}  // namespace maskl::test
