// Where a read of a parameter is out of range and affects a result.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "compiler/ir/graph.hpp"

namespace maskl::passes {

/// One index of one read.
struct AxisRead {
  std::size_t parameter;
  std::size_t axis;
  ir::Id index;
  bool takes_any_negative = false;  ///< As count() does. Other indices count from the end, as far as the axis reaches.

  bool operator==(const AxisRead&) const = default;
};

struct BadReads {
  /// Its mask keeps the pairs at which a bad read affects the result. It is false if no suspect is out of range.
  ir::Program program;
  std::vector<AxisRead> suspects;
  ir::Uses guard_uses = 0;  ///< Of all that the condition reads besides the suspects.
};

/// Of the mask as it was written, or with a score, of that at the pairs which the mask keeps. A read does not affect
/// what another operand decides alone, as in `kv < n && t[kv]`. An index that depends on `score` is not followed.
BadReads find_bad_reads(const ir::Graph& graph, ir::Id mask, std::optional<ir::Id> score = {});

/// A Segment for each different row that the roots search.
std::vector<ir::Id> searched_rows(const ir::Graph& graph, std::span<const ir::Id> roots);

}  // namespace maskl::passes
