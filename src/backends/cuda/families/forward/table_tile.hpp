// When TMA can load a score's table of pairs in tiles, and how it is told to.
#pragma once

#include "abi/forward.h"
#include "backends/cuda/driver/target.hpp"
#include "compiler/schedule/tables.hpp"
#include "runtime/call.hpp"

namespace maskl::cuda {

/// Null while it is unbound.
const Tensor* table_of(const schedule::TileRead& read, const ir::Graph& graph, const runtime::Problem& problem);

/// Its rows must be contiguous and aligned, and the host must see that each tile starts at a whole chunk, and that no
/// index is negative and so wraps. False while the table is unbound.
bool can_load_table_tile(const schedule::TileRead& read, const ir::Graph& graph, const runtime::Problem& problem);

abi::TensorMap table_map_of(const schedule::TileRead& read, const ir::Graph& graph, const runtime::Problem& problem,
                            int box_queries);

/// Sets table_map and streams_table, once the plan is set.
void describe_table(const schedule::TileRead& read, const ir::Graph& graph, const runtime::Problem& problem,
                    const Target& target, abi::ForwardArguments& arguments);

}  // namespace maskl::cuda
