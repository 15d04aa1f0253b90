// Finds where a mask asks about a table that has a byte for each pair. A planner can answer for many pairs at once.
#pragma once

#include <cstddef>
#include <vector>

#include "compiler/ir/graph.hpp"

namespace maskl::schedule {

/// A Bool that varies within a tile only by one byte of a table.
struct ByteTest {
  ir::Id test;
  ir::Id load;  ///< The test itself, if the table holds bools.
  /// These two indices go up by 1 with each query and each key. The others are the same throughout a tile.
  std::size_t query_axis;
  std::size_t key_axis;
};

/// The smallest such Bools in the mask.
std::vector<ByteTest> byte_tests_in(const ir::Graph& graph, ir::Id mask);

}  // namespace maskl::schedule
