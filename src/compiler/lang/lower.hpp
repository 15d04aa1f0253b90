#pragma once

#include "compiler/ir/graph.hpp"
#include "compiler/lang/names.hpp"

namespace maskl::lang {

/// Checks the types of a mask or a score, and adds it to a graph that has the names' parameters.
ir::Id lower_program(ir::Graph& graph, const Names& names, const Resolved& program);

}  // namespace maskl::lang
