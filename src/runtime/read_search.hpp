// The search for reads that are out of range: the host rules out what it can, and the rest is a mask to be planned.
#pragma once

#include <optional>

#include "runtime/index_ranges.hpp"

namespace maskl::runtime {

class ReadSearch {
 public:
  /// The arguments are those of passes::find_bad_reads.
  ReadSearch(const ir::Graph& graph, ir::Id mask, std::optional<ir::Id> score = {});

  /// Whether any call can need a search.
  bool has_suspects() const { return !ranges_.reads().empty(); }
  /// Whether a call of these shapes can, with any host scalars and offsets.
  bool may_be_needed(const Problem& problem) const;

  struct Need {
    abi::u32 subject;  ///< Names the parameters that are in doubt.
    ir::Uses uses;     ///< The search need not tell apart what these leave out.
  };
  /// Nothing if every read is proved in range, or trusted.
  std::optional<Need> need_for(const Problem& problem) const;

  /// Its mask keeps the pairs at which a bad read affects the result.
  const ir::Program& program() const { return found_.program; }
  const std::vector<passes::AxisRead>& suspects() const { return ranges_.reads(); }

 private:
  passes::BadReads found_;
  IndexRanges ranges_;
};

}  // namespace maskl::runtime
