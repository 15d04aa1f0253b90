// Rewrites expressions into a smaller, canonical form that gives the same result at every point.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "compiler/ir/graph.hpp"

namespace maskl::passes {

/// One line for each of the first thousand rewrites: "rule-name: before -> after".
using Trace = std::vector<std::string>;

/// Adds the simplified roots to the graph and returns them, in order. Accepts every operator. Simplifying a result
/// again changes nothing, and its structure does not depend on the order in which the graph was built.
std::vector<ir::Id> simplify(ir::Graph& graph, std::span<const ir::Id> roots, Trace* trace = nullptr);

inline ir::Id simplify(ir::Graph& graph, ir::Id root, Trace* trace = nullptr) {
  return simplify(graph, std::span(&root, 1), trace).front();
}

}  // namespace maskl::passes
