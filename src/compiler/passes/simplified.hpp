#pragma once

#include "compiler/ir/graph.hpp"

namespace maskl::passes {

/// What optimise() hoists and bounds: both parts simplified, with the conditions under which the score is -inf moved
/// into the mask. The graph keeps its nodes.
ir::Program simplified(ir::Program program);

}  // namespace maskl::passes
