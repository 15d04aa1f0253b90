// Lattices: masks that take both positions apart by remainders. It is read from the simplified IR.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "compiler/ir/interpreter.hpp"
#include "compiler/passes/pipeline.hpp"

namespace maskl::schedule {

struct LatticeForm {
  ir::Program simple;
  ir::Id written_mask{}, written_score{};  ///< In the same graph.
  /// The mask less its one-sided conditions on tensors. The host can evaluate it.
  ir::Id shape{};
  std::vector<std::size_t> scalars;  ///< The parameters that `shape` reads.
};

/// It follows from the optimised mask alone, so programs that share plans agree.
std::optional<LatticeForm> lattice_of(const passes::Optimised& program);

/// What the remainders come to in one call.
struct Periods {
  /// Ascending: after so many positions, a remainder repeats on both sides. `q // 52 % 30` gives 1560.
  std::vector<std::int64_t> lengths;
  std::array<std::int64_t, 2> origins{};  ///< The positions from which the queries' and the keys' quotients count.
};

/// `values` has been run on the form's shape.
Periods periods_of(const LatticeForm& form, const ir::Interpreter& values);

}  // namespace maskl::schedule
