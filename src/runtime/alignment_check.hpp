// Refuses a call that leaves q_offset out where its meaning depends on it.
#pragma once

#include <span>

#include "compiler/passes/alignment.hpp"
#include "runtime/index_ranges.hpp"

namespace maskl::runtime {

class AlignmentCheck {
 public:
  AlignmentCheck(const ir::Graph& graph, std::span<const ir::Id> roots)
      : AlignmentCheck(graph, passes::find_alignment(graph, roots)) {}

  /// For a call without q_offset. Fails if the host can tell that its lengths differ, and returns whether their
  /// contents must still be compared.
  bool check(const Problem& problem) const;

 private:
  AlignmentCheck(const ir::Graph& graph, const passes::Alignment& found)
      : relates_positions_(found.relates_positions), pair_tables_(graph, found.pair_tables) {}

  bool fits_both_ways(Problem problem) const;

  bool relates_positions_;
  IndexRanges pair_tables_;
};

}  // namespace maskl::runtime
