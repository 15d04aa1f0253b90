// From a lowered program to what the back ends compile.
#pragma once

#include <bitset>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "compiler/ir/graph.hpp"

namespace maskl::passes {

enum class Side : std::uint8_t { Query, Key };

/// The running count along one row of a tensor: entry i says how many of elements 0 to i equal a value.
struct CountTable {
  /// A Count node, whose row and value are free of q, kv and other tables; its last operand is ignored.
  /// Its uses say whether sequences and heads need a table each.
  ir::Id count;
};

/// One value for each query or each key. It may read count tables, but no token table.
struct TokenTable {
  Side side;
  ir::Id value;  ///< Its uses say whether sequences and heads need a table each.
  /// An Int that 32 bits hold, or a Bool or Float. The Token that reads a narrow Int has a 32-bit range.
  bool narrow;
};

/// An expression with its costly one-sided parts moved into tables, which are filled first, counts before tokens.
struct Hoisted {
  ir::Id value{};
  std::vector<CountTable> counts;
  std::vector<TokenTable> tokens;
};

/// A value reduced over the in-range queries or keys of a tile. It may read count tables, but no token table.
struct Summary {
  enum class Reduce : std::uint8_t { Min, Max, BitOr };
  Side side;
  Reduce reduce;  ///< As the IR's operator of that name.
  ir::Id value;   ///< An Int, or for Min and Max a real.
};

/// Two Bools over a tile's corners and summaries, sound for tiles of any size. They read no token table.
struct TileBounds {
  std::vector<Summary> summaries;
  ir::Id may_keep{};                  ///< False proves the tile empty.
  ir::Id must_keep{};                 ///< True proves it full.
  std::vector<std::string> unproved;  ///< In words, each part of the mask that the bounds cannot see into.
};

/// A set of a graph's parameters, by index.
using ParameterSet = std::bitset<ir::max_parameters>;

struct ReadDerivative {
  ir::Id read;        ///< A Load or a Scalar. A Load's index wraps as usual, and one out of range gets no gradient.
  ir::Id derivative;  ///< A Float: of the score, by the value read.
};

/// They may be NaN where a pair is masked or its score is -inf, so such pairs are left out, not multiplied by zero.
struct Derivatives {
  ir::Id by_score{};  ///< A Float: of the score, by Var::Score. The Const 1 for a score that only adds a bias.
  /// A wanted parameter may have many reads, which add up, or none.
  std::vector<ReadDerivative> by_read{};

  /// The score, by_score, and then each read followed by its derivative.
  std::vector<ir::Id> roots_with(ir::Id score) const;
  /// What a back end computes: the score, by_score, and then for each read its derivative and its indices.
  std::vector<ir::Id> roots_and_indices(const ir::Graph& graph, ir::Id score) const;
};

struct Optimised {
  ir::Graph graph;
  Hoisted mask;  ///< Reads only parameters that the mask's text names. Its tables live in the plan.
  TileBounds bounds;
  Hoisted score;  ///< Its tables, numbered apart from the mask's, are filled by each call. Most scores have none.
  std::optional<Derivatives> derivatives;  ///< They read the score's tables.
  ir::Id written_mask{}, written_score{};  ///< As they were lowered, which decides whether a read is guarded.
};

struct PipelineOptions {
  /// Moves c of an outermost where(c, x, -inf) from the score into the mask. Off for reading a block mask back.
  bool fold_score_into_mask = true;
  /// Asks for derivatives, by the score and by these parameters. The mask and its bounds do not depend on it.
  std::optional<ParameterSet> backward{};
  /// Gives a table to each one-sided part that reads memory, as every reordered position does.
  bool tables_all_reads = false;
};

/// Simplifies, hoists, bounds and narrows. Programs that simplify alike give results of the same structure.
Optimised optimise(const ir::Program& program, const PipelineOptions& options = {});

}  // namespace maskl::passes
