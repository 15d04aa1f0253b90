// The indices of a read, and how a bare b or h broadcasts over an axis of size 1.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "compiler/ir/graph.hpp"

namespace maskl::ir {

/// Those operands of a read of a parameter that index an axis each, from the first axis on. Not for boxes.
std::span<const Id> indices_of(const Graph& graph, const Node& read);

/// What to index that axis with: for a bare b or h, `the axis's size == 1 ? 0 : index`, and otherwise the index.
Id broadcast_index(Graph& graph, std::int64_t parameter, std::size_t axis, Id index);

/// One of a read's indices as it was before broadcast_index.
Id written_index(const Graph& graph, const Node& read, std::size_t axis);

/// The b, h, q or kv that indexes an axis by itself, if one does.
std::optional<Var> bare_index(const Graph& graph, const Node& read, std::size_t axis);

}  // namespace maskl::ir
