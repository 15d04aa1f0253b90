// What a backward kernel is told of a score's reads, so that each class of them gets its own way out of a tile.
#pragma once

#include <cstddef>
#include <string>

#include "backends/cuda/codegen/program_data.hpp"

namespace maskl::cuda {

/// What adding to the gradients adds to each pair's passes::compile_cost.
std::size_t cost_of_gradients(const ProgramData& score);

/// Whether a tiled backward kernel can sum the gradient of this read by query and key on chip, a diagonal at a time.
/// The score is then short enough to be inlined.
bool can_sum_by_squares(const ProgramData& score, ir::Id read);

/// Members of a Score with derivatives: reach_of() and only_adds_reads. A score whose functions are not `inlined` has
/// all its reads gathered.
std::string emit_read_classes(const ProgramData& score, bool inlined);

}  // namespace maskl::cuda
