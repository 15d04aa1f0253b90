// Makes the work that a thread queues depend on a word of device memory, so that the host need not read it.
#pragma once

#include <cstdint>

#include "abi/order.h"
#include "backends/cuda/driver/module.hpp"

namespace maskl::cuda {

/// While it lives, every kernel that its thread launches is given this gate.
class GateScope {
 public:
  /// `clear` takes the address and the number of words to zero, and has a thread for each.
  /// With `follows_other`, kernels behind the opposite gate were just launched, the first of them without overlap.
  GateScope(abi::Gate gate, const Kernel& clear, bool follows_other);
  GateScope(const GateScope&) = delete;
  GateScope& operator=(const GateScope&) = delete;
  ~GateScope();
};

inline constexpr int clearing_threads = 256;

const abi::Gate& current_gate();

/// True once, for the first launch that follows the other gate's. One of the two does nothing, so they may overlap.
bool take_overlap();

/// Zeroes 32-bit words, unless the gate is closed.
void clear_words(const void* address, std::int64_t words, CUstream stream);

}  // namespace maskl::cuda
