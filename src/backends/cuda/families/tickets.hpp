// The counter from which persistent blocks draw their items.
#pragma once

#include "abi/launch.h"
#include "backends/cuda/driver/driver.hpp"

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

}  // namespace maskl::cuda
