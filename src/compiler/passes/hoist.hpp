// Moves work out of the code that runs for each pair, into tables that are filled in linear time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "compiler/passes/expr.hpp"
#include "compiler/passes/pipeline.hpp"

namespace maskl::passes {

/// Past this many, one-sided values stay in the pair's code.
inline constexpr std::size_t max_token_tables = 16;
/// Each is as long as its row, and takes room among a kernel's arguments. More are an error.
inline constexpr std::size_t max_count_tables = 64;

/// Replaces each Count with a Prefix of one of `tables`, which it extends.
Expr hoist_counts(Expr root, std::vector<CountTable>& tables);

enum class Hoist : std::uint8_t {
  Searches,       ///< Only count, segment and `in`: for tables that each call must fill.
  AllCostlyWork,  ///< Also divisions, chains of loads and the like: for tables that a plan keeps.
  AllReads,       ///< Also single loads: for a reordered program.
};

/// Replaces the largest one-sided parts that are worth it with Tokens of `tables`, which starts empty.
/// Reads of the `pinned` parameters stay where they are.
std::vector<Expr> hoist_tokens(const std::vector<Expr>& roots, Hoist what, std::vector<TokenTable>& tables,
                               const ParameterSet& pinned = {});

}  // namespace maskl::passes
