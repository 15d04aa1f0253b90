// What values each Int can take, from its operators, the parameters' dtypes and the limit on positions.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "ir/graph.hpp"

namespace maskl::passes {

/// Inclusive. A Bool lies in [0, 1]; a Float's range says nothing.
struct Range {
  std::int64_t low = std::numeric_limits<std::int64_t>::min();
  std::int64_t high = std::numeric_limits<std::int64_t>::max();

  bool fits_32_bits() const {
    return low >= std::numeric_limits<std::int32_t>::min() && high <= std::numeric_limits<std::int32_t>::max();
  }
};

/// Follows a graph as it grows. Tensor axes are shorter than 2^31.
class Ranges {
 public:
  explicit Ranges(const ir::Graph& graph) : graph_(&graph) {}
  Range operator[](ir::Id id);

 private:
  const ir::Graph* graph_;
  std::vector<Range> known_;
};

}  // namespace maskl::passes
