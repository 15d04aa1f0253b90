// A long expression as data for a short loop. A compiler's time grows faster than its input, so past some cost a back
// end compiles one case for each kind of step, and no more.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "compiler/ir/graph.hpp"

namespace maskl::passes {

/// Roughly how many instructions a node becomes. A loop or a branch counts for more, as it does in compile time.
std::size_t compile_cost(const ir::Graph& graph, ir::Id id);
/// Of all that the roots need.
std::size_t compile_cost(const ir::Graph& graph, std::span<const ir::Id> roots);

/// Values live in numbered cells, which are used again once their last reader has run.
struct Tape {
  /// `exact` is indexed by node, and marks the floats that may not be approximated.
  Tape(const ir::Graph& graph, std::span<const ir::Id> roots, const std::vector<bool>& exact);

  /// The leaves that are not constants. Cell i holds leaf i before the first step.
  std::vector<ir::Id> inputs;
  /// A step is its kind, the cell of its result, and a cell for each operand. The kind that follows the last of
  /// `kinds` is a constant, with the low and the high half of its imm in place of operands.
  std::vector<std::uint32_t> words;
  /// For each root, its cell after the last step.
  std::vector<std::uint32_t> results;
  std::uint32_t cells = 0;

  /// Holds the kinds. Their operands are Tokens of which nothing is known, so their code serves any values.
  ir::Graph generic;
  std::vector<ir::Id> kinds;
  std::vector<bool> exact_kinds;  ///< Indexed by node of `generic`.
};

}  // namespace maskl::passes
