// What values each Int can take, from its operators, the parameters' dtypes and the limit on positions.
#pragma once

#include <optional>
#include <vector>

#include "compiler/ir/graph.hpp"

namespace maskl::passes {

/// A Bool lies in [0, 1]; a real's range says nothing.
using ir::Range;

/// The values that an element of a bool or int tensor can have.
Range range_of(DType dtype);

/// The range of an Add, Sub or Mul, or nothing if it can wrap.
std::optional<Range> range_without_wrapping(ir::Op op, Range x, Range y);

/// Follows a graph as it grows. Tensor axes are shorter than 2^31.
class Ranges {
 public:
  explicit Ranges(const ir::Graph& graph) : graph_(&graph) {}
  Range operator[](ir::Id id);

 private:
  Range infer(const ir::Node& node) const;

  const ir::Graph* graph_;
  std::vector<Range> known_;
};

}  // namespace maskl::passes
