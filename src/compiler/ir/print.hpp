#pragma once

#include <string>
#include <string_view>

#include "compiler/ir/graph.hpp"

namespace maskl::ir {

/// MaskL text that means the same under the same bindings. Shared and deeply nested nodes get a `let`, each followed
/// by `separator`. Table and box operators, which the language lacks, print as calls.
std::string print(const Graph& graph, Id root, std::string_view separator = "\n");

}  // namespace maskl::ir
