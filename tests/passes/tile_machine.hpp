// What a back end does with an optimised program, done slowly with the interpreter.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "compiler/ir/interpreter.hpp"
#include "compiler/passes/pipeline.hpp"
#include "support/written.hpp"

namespace maskl::test {

/// Texts lowered for their bindings, and then optimised.
struct Compiled : Written {
  Compiled(const Source& source, Params bindings, const passes::PipelineOptions& options = {});

  passes::Optimised optimised;
};

/// How many of the nodes that the roots need have that operator.
std::ptrdiff_t count_of(ir::Op op, const ir::Graph& graph, std::span<const ir::Id> roots);

/// Evaluates roots that read the tables of `hoisted`.
ir::Interpreter interpreter_with_tables(const Compiled& compiled, const passes::Hoisted& hoisted,
                                        std::span<const ir::Id> roots, ir::TableReader summaries = {});

/// Positions, inclusive.
struct Tile {
  std::int64_t q_first, q_last, kv_first, kv_last;
};

/// For one sequence and head.
class TileJudge {
 public:
  TileJudge(const Compiled& compiled, const ir::Point& sequence);
  TileJudge(const TileJudge&) = delete;
  TileJudge& operator=(const TileJudge&) = delete;

  /// Partial where the bounds decide nothing.
  Block by_proof(const Tile& tile);
  /// From the mask as written.
  Block by_trial(const Tile& tile);
  /// Holds the values that the last proof computed.
  const ir::Interpreter& bounds() const { return bounds_; }

 private:
  ir::Datum summarise(std::size_t index, const ir::Point& tile);

  const passes::TileBounds* program_;
  ir::Point sequence_;
  ir::Interpreter written_;
  ir::Interpreter bounds_;
  std::vector<ir::Interpreter> summary_values_;
  std::vector<ir::Type> summary_types_;
  std::map<std::array<std::int64_t, 3>, ir::Datum> summaries_;
};

}  // namespace maskl::test
