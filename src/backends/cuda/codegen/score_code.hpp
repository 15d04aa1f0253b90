// A score's functions of a pair: pair(), or with derivatives derive(), and for each a twin that is given what a tile
// shares. pair_in_tile() and derive_in_tile() take what diagonal() computes, the entry of the schedule::TileRead, and
// the entry of the Lookup. Where a score has no such thing, its twin ignores the argument.
#pragma once

#include <cstddef>
#include <string>

#include "backends/cuda/codegen/stages.hpp"
#include "compiler/schedule/tables.hpp"

namespace maskl::cuda {

/// Whether a score that costs this much for each pair is not unrolled over a tile.
bool is_long(const ProgramData& score, std::size_t cost);

/// A score too large to inline shares nothing between pairs.
schedule::ScoreTables shared_tables_of(const ProgramData& score);

/// `loads_tile` is ProgramParts'.
std::string emit_score_functions(const ProgramData& score, const Stages& stages, bool loads_tile, bool inlined);

}  // namespace maskl::cuda
