// Proves indices in range from what the host knows of a call. Most correct programs need no other check.
#pragma once

#include <span>
#include <vector>

#include "compiler/passes/bad_reads.hpp"
#include "runtime/call.hpp"

namespace maskl::runtime {

class IndexRanges {
 public:
  IndexRanges(const ir::Graph& graph, std::vector<passes::AxisRead> reads);

  /// Whether the call's host scalars and offsets may be relied on, or the answer must hold for any.
  enum class Given : bool { shapes, values };

  /// The reads that may be out of range at some pair. The result lasts until this thread's next call.
  std::span<const passes::AxisRead* const> unproved(const Problem& problem, Given given) const;

  const std::vector<passes::AxisRead>& reads() const { return reads_; }

  struct Step {
    ir::Op op;
    std::int64_t imm;
    std::vector<std::size_t> operands;  ///< Earlier steps. None for an operator that is not followed.
    ir::Range range;                    ///< In every call.
  };

 private:
  std::vector<passes::AxisRead> reads_;
  std::vector<Step> steps_;
  std::vector<std::size_t> step_of_read_;
};

}  // namespace maskl::runtime
