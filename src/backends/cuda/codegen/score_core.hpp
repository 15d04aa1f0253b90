// A score of the form outer * core(inner * score), as a soft cap is. Kernels multiply by a scale before a score and by
// log2(e) after it, so both factors can come free.
#pragma once

#include <string>

#include "backends/cuda/codegen/expression.hpp"

namespace maskl::cuda {

/// Whether the score has that form, and depends on no position.
bool has_score_core(const ir::Graph& graph, ir::Id score);

/// Score::has_core, and if so inner(), core() and outer().
std::string emit_score_core(Dialect& dialect, ir::Id score);

}  // namespace maskl::cuda
