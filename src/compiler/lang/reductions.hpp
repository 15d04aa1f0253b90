// An expression over rows is lowered once, with a placeholder for the last index. A reduction then unrolls it for the
// rows' length, so that passes, gradients and back ends see only plain reads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "compiler/ir/graph.hpp"
#include "compiler/lang/inliner.hpp"

namespace maskl::lang {

class Reducer {
 public:
  Reducer(ir::Graph& graph, const Names& names, const Tree& tree);

  /// The placeholder. A program that reduces nothing has none, and cannot take a row for a value.
  std::optional<ir::Id> entry() const { return entry_; }
  /// Folds Add, Min, Max, And or Or over the entries.
  ir::Id reduce(const Site& site, ir::Op op, ir::Id body);
  /// Fails if the program's result is still a row.
  void check_reduced(const Site& site, ir::Id result) const;

 private:
  /// The nodes that depend on the placeholder, operands first.
  std::vector<ir::Id> nodes_over_rows(ir::Id body) const;
  bool is_row(ir::Id id) const;
  /// `any(row == x)` and `all(row != x)`, which serve any length.
  std::optional<ir::Id> as_search(ir::Op op, ir::Id body);
  std::int64_t fix_length(const Site& site, const std::vector<ir::Id>& nodes);
  ir::Id at(const std::vector<ir::Id>& nodes, std::int64_t index);

  ir::Graph& graph_;
  const Names& names_;
  std::optional<ir::Id> entry_;
  std::size_t unrolled_nodes_ = 0;
};

}  // namespace maskl::lang
