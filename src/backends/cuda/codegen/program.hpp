// A mask or a score as the struct that the kernels in kernels/ are instantiated with.
#pragma once

#include <optional>
#include <string>

#include "backends/cuda/codegen/program_data.hpp"
#include "compiler/schedule/tables.hpp"

namespace maskl::cuda {

struct ProgramParts {
  const char* name;
  /// Adds the functions that fill the tables, and a mask's bounds.
  bool tables = false;
  bool coarse_tanh = false;
  /// The kernel loads the score's schedule::TileRead, and hands its entries to pair_in_tile().
  bool loads_tile = false;
};

/// The program is cut into stages by what each part depends on: head(), query(), key() and pair(). A kernel calls each
/// as seldom as it can. score_code.hpp has what a score adds.
std::string emit_program(const ProgramData& data, const ProgramParts& parts);

/// The read that ProgramParts::loads_tile means, if the score has one.
std::optional<schedule::TileRead> tile_read_of(const ProgramData& score);

/// `extern "C" __global__ void NAME(...)` around one call. Each parameter is "Type name".
std::string emit_entry(const std::string& name, int threads, std::span<const std::string> parameters,
                       const std::string& call, int blocks_per_multiprocessor = 1);

/// Puts the includes ahead of generated declarations, and indents those.
std::string emit_file(std::span<const std::string_view> includes, const std::string& declarations);

}  // namespace maskl::cuda
