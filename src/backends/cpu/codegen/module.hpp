// The functions that a program compiles to. Rows and columns count from a sequence's first token.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "backends/cpu/frame.hpp"
#include "backends/cpu/math/math.hpp"

namespace maskl::cpu {

/// "mask": for the panel of queries at `row`, one KeepBits for each of `count` keys from `column` on.
using MaskFunction = void(const Cell* frame, std::int64_t row, std::int64_t column, std::int64_t count, KeepBits* keep);
/// "score": the same pairs' scores, in place.
using ScoreFunction = void(const Cell* frame, std::int64_t row, std::int64_t column, std::int64_t count, float* scores);
/// For each pair of a panel, the element of a parameter that one read reaches, or -1, and the score's slope by it.
struct ReadSlopes {
  std::array<std::int64_t, panel_scores> elements;
  std::array<float, panel_scores> slopes;
};
/// "derivatives": as "score", with its slopes by the logit and by each of the reads in the program's Derivatives.
using DerivativesFunction = void(const Cell* frame, std::int64_t row, std::int64_t column, std::int64_t count,
                                 float* scores, float* slopes, ReadSlopes* reads);
/// "mask_token_I", "score_token_I" and "summary_I": the values of panel_rows tokens from `first` on.
using TokenFunction = void(const Cell* frame, std::int64_t first, Cell* values);

inline constexpr int bounds_lanes = 8;
/// What one side of a tile tells the bounds: its first and last positions, then a Cell for each summary.
inline constexpr std::size_t corner_facts = 2;
/// A bit for each lane.
struct Verdicts {
  std::uint16_t may_keep;
  std::uint16_t must_keep;
};
/// "bounds": judges bounds_lanes tiles of one row. `queries` is [fact] and `keys` is [fact][lane].
using BoundsFunction = void(const Cell* frame, const Cell* queries, const Cell* keys, Verdicts* verdicts);

inline std::string numbered(std::string_view name, std::size_t index) {
  return std::string(name) + "_" + std::to_string(index);
}

/// Entries of a token table are i32 if it is narrow, else i64.
inline int entry_bytes(const passes::TokenTable& table) { return table.narrow ? 4 : 8; }

struct ModuleText {
  std::string text;  ///< LLVM's, for all of those functions.
  /// How many slots past its end a frame needs, in which large programs keep their values.
  std::size_t tape_slots;
};
ModuleText write_module(const passes::Optimised& program);

}  // namespace maskl::cpu
