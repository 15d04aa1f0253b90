// How a plan's rows are ordered and dealt out to the blocks of a persistent kernel.
#pragma once

#include <cstdint>

#include "cuda/platform/driver.hpp"
#include "launch.h"

namespace maskl::cuda {

/// What blocks draw their tickets from: the stream's own counter inside the module, or else one in the workspace.
struct TicketCounter {
  int index = -1;
  abi::u32* in_workspace = nullptr;

  /// A launch that is being captured gets none of its own, since it may be replayed on any stream.
  static TicketCounter of(CUstream stream);

  bool needs_workspace() const { return index < 0; }
  /// Queues what must come before the launch.
  void prepare(CUstream stream) const;
};

/// A section's rows are reordered freely, so together they should stream no more columns than L2 holds:
/// `cached_columns`, counting what a column has for one key head.
int section_rows_for(const abi::Grid& grid, std::int64_t cached_columns);

abi::Work work_for(const abi::Plan& plan, int heads_per_item, std::int64_t cached_columns, const Gpu& gpu,
                   TicketCounter counter);

}  // namespace maskl::cuda
