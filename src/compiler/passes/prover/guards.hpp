// Which tokens matter to each part of a mask. In `image[q] > 0 && image[q] == image[kv]`, the equality matters only
// for queries whose id is positive, so its summaries can leave the others out.
#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "compiler/passes/expr.hpp"
#include "compiler/passes/pipeline.hpp"

namespace maskl::passes {

/// A node's interval needs to hold only at the pairs that pass its guards. That is sound because a guard is a
/// one-sided Bool, whose own interval holds at every pair: where one fails, it decides the And, Or or Select above.
class Guards {
 public:
  /// `nodes` is a mask in post order.
  explicit Guards(std::span<const Expr> nodes);

  /// A Bool that is true for the tokens of one side at which the value of x can matter.
  Expr of(Expr x, Side side) const;

 private:
  std::unordered_map<ir::Id, std::vector<Expr>> guards_;
};

}  // namespace maskl::passes
