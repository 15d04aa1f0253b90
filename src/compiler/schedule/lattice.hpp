// Lattices: masks that take both positions apart by remainders.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "compiler/ir/interpreter.hpp"
#include "compiler/schedule/order_form.hpp"

namespace maskl::schedule {

/// Whether the form's mask has a lattice. If so, this gives it the lattice's shape, and labels for any global tokens.
bool find_lattice(OrderForm& form);

/// What the remainders come to in one call.
struct Periods {
  /// Ascending: after so many positions, a remainder repeats on both sides. `q // 52 % 30` gives 1560.
  std::vector<std::int64_t> lengths;
  std::array<std::int64_t, 2> origins{};  ///< The positions from which the queries' and the keys' quotients count.
};

/// `values` has been run on the form's shape.
Periods periods_of(const OrderForm& form, const ir::Interpreter& values);

}  // namespace maskl::schedule
