// The IR's operators take operands of one type. These build the language's conversions and comparisons from them.
#pragma once

#include <cstdint>

#include "compiler/ir/graph.hpp"
#include "compiler/lang/syntax.hpp"

namespace maskl::lang {

/// As bool(x), int(x), float(x) and double(x) do.
ir::Id convert(ir::Graph& graph, ir::Id x, ir::Type type);

/// What the language knows of a real, beyond its type in the IR.
enum class Format : std::uint8_t {
  Own,
  Number,  // a Double made of numbers and ints alone, which becomes a Float beside one
  Bf16,    // a Float made of bf16 values and numbers alone
  F16,
};

/// The nearest Float, and then the nearest that the format holds.
ir::Id rounded(ir::Graph& graph, ir::Id x, Format format);

/// Exact, whatever the two types.
ir::Id compare(ir::Graph& graph, Relation relation, ir::Id x, ir::Id y);

}  // namespace maskl::lang
