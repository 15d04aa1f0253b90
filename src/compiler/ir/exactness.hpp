// Which floats must round alike on every back end.
#pragma once

#include <span>
#include <vector>

#include "compiler/ir/graph.hpp"

namespace maskl::ir {

/// For each node of the graph, by index_of: whether it is a Float that does not read the score, and that flows, below
/// one of the roots, into a comparison, int, count, in, or an operator with steps. The other Floats may be fused or
/// approximated, and no Double may. Every Float below a mask is marked. The value of a table is not below its reader:
/// keep it exact.
std::vector<bool> reproducible_floats(const Graph& graph, std::span<const Id> roots);

}  // namespace maskl::ir
