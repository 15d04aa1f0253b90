// Classifies a score's reads by how their indices depend on q and kv, which decides how each reaches a tile.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "compiler/passes/pipeline.hpp"

namespace maskl::schedule {

/// What a value depends on within a tile.
enum class Reach : std::uint8_t { head, query, key, distance, pair };

/// By node, for those that the roots need. `q + n - kv` and all that follows from it alone reach by distance.
std::vector<Reach> reaches_of(const ir::Graph& graph, std::span<const ir::Id> roots);

/// The axes that follow the query and the key, one by one. A tile's pairs all have the same indices on the others.
struct TileAxes {
  std::size_t query;
  std::size_t key;
};

/// A Load of floats that has such axes, whose indices are the query and the key themselves.
struct TileRead {
  ir::Id load;
  TileAxes axes;
  /// Whether an index counts from the sequence's first token, and not from position 0.
  bool queries_from_first = false;
  bool keys_from_first = false;
};

struct ScoreTables {
  /// The largest values that depend on kv - q alone and are worth computing once for each of a tile's diagonals.
  std::vector<ir::Id> diagonals;
  std::optional<TileRead> tile;  ///< The first, if there are several.
  /// The first other Load of floats by query and key that is_separable().
  std::optional<ir::Id> lookup;
};
/// The roots are the score, and any of its derivatives.
ScoreTables classify_tables(const ir::Graph& graph, std::span<const ir::Id> roots);

/// Whether each index of a Load is a term of the query plus a term of the key.
bool is_separable(const ir::Graph& graph, ir::Id load);

/// Whether a Load varies by kv - q alone within any square of 16 by 16 that starts at multiples of 16, if the offsets
/// are such multiples too. One by the two distances on an image does, if its width is.
bool has_diagonals_in_squares(const ir::Graph& graph, ir::Id load);

/// A read of floats by query and key, but not by their distance alone, whose gradient is wanted.
struct PairGradient {
  std::size_t read;  ///< In Derivatives::by_read.
  /// If it has them, and no other read adds to its parameter's gradient. That can then be stored a tile at a time.
  std::optional<TileAxes> stored_by;
};
/// Those that can be stored come first.
std::vector<PairGradient> pair_gradients_of(const ir::Graph& graph, const passes::Derivatives& derivatives);

/// A line of words for each read of a table.
std::vector<std::string> describe_reads(const ir::Graph& graph, const passes::Hoisted& score);

}  // namespace maskl::schedule
