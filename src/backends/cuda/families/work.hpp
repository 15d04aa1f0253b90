// How a plan's rows are ordered and dealt out to blocks.
#pragma once

#include <cstdint>

#include "abi/launch.h"
#include "backends/cuda/families/tiles.hpp"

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

/// How many columns stay in L2, if each has this many bytes for one key head.
std::int64_t cached_columns(const Target& target, std::size_t column_bytes);

/// A section's rows are reordered freely, so together they should stream no more than `cached_columns`.
int section_rows_for(const abi::Grid& grid, std::int64_t cached_columns);

/// `resident_blocks` is of the whole GPU.
abi::Work work_for(const abi::Plan& plan, int heads_per_item, std::int64_t cached_columns, int resident_blocks,
                   TicketCounter counter);

/// Hopper's blocks stay on their SMs and draw items; the portable family has a block for each.
std::int64_t blocks_for(const abi::Work& work, const Tiles& tiles, const Gpu& gpu);

}  // namespace maskl::cuda
