// Operators on reals that the IR spells with several of its own. Each has PyTorch's value and gradient.
#pragma once

#include <span>

#include "compiler/ir/graph.hpp"

namespace maskl::lang {

ir::Id real_floor_div(ir::Graph& graph, ir::Id x, ir::Id y);
ir::Id real_mod(ir::Graph& graph, ir::Id x, ir::Id y);

/// `clamped` is clamp(x, low, high). At a tie, x takes the whole gradient.
ir::Id with_clamp_gradient(ir::Graph& graph, ir::Id clamped, ir::Id x, ir::Id low, ir::Id high);
/// `extreme` is the least or the greatest of the entries. Those that equal it share the gradient evenly.
ir::Id with_shared_gradient(ir::Graph& graph, ir::Id extreme, std::span<const ir::Id> entries);

}  // namespace maskl::lang
