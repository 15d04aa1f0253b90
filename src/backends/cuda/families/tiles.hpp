// Which family of kernel runs, and with which tiles. It follows from the formats and the target's shared memory.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "backends/cuda/codegen/formats.hpp"
#include "backends/cuda/driver/target.hpp"

namespace maskl::cuda {

enum class Family : std::uint8_t { hopper, portable };
enum class Pass : std::uint8_t { forward, decode, backward };

/// kernels/ sees these in its Config.
struct Tiles {
  Family family;
  int warps;    ///< That compute.
  int rows;     ///< That a block owns: queries, or in the backward pass keys.
  int columns;  ///< That it takes at a step.
  int stages;
  int widest;  ///< The dim that registers have room for: of values, or in the backward pass of keys too.

  int value_part = 0;  ///< Wider values are cut into parts, each of which computes the scores again.
  int value_parts = 1;
  int q_stages = 1;            ///< In Hopper's forward kernel.
  bool stages_output = false;  ///< There too, if it has room to leave its stores to the copy engine.
  int shared_bytes = 0;
  int resident_blocks = 1;  ///< On one SM.

  int threads() const;
  /// The columns of the plan's tiles.
  int plan_columns(Pass pass) const;
};

/// What of a program bears on its tiles.
struct Demands {
  bool has_pair_code = false;   ///< A score, or dropout. Scores share plans, so this never changes the plan's tiles.
  bool has_layout = false;      ///< The mask reads a table by query and key together, as block layouts do.
  bool has_short_rows = false;  ///< The mask cuts a query's keys off at both ends, as windows and documents do.
};

/// Null if none fit.
std::optional<Tiles> find_tiles(Pass pass, const Formats& formats, const Target& target, Demands demands);
/// The `unsupported` error for when none do.
[[noreturn]] void refuse_tiles(Pass pass, const Formats& formats, const Target& target);
/// Throws that error instead.
Tiles choose_tiles(Pass pass, const Formats& formats, const Target& target, Demands demands);

/// In a line of words.
std::string describe(Pass pass, const Tiles& tiles);
/// The target, then the choices for common dims.
std::vector<std::string> explain_tiles(const Target& target);

}  // namespace maskl::cuda
