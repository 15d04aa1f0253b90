// Runs a grid to its end.
#pragma once

#include <array>
#include <vector>

#include "emulator/machine/kernel.hpp"

namespace maskl::emulator {

using Dimensions = std::array<u32, 3>;

constexpr u64 volume(const Dimensions& sizes) { return u64{sizes[0]} * sizes[1] * sizes[2]; }
constexpr Dimensions position_in(const Dimensions& sizes, u64 index) {
  return {static_cast<u32>(index % sizes[0]), static_cast<u32>(index / sizes[0] % sizes[1]),
          static_cast<u32>(index / sizes[0] / sizes[1])};
}

struct Launch {
  const Kernel* kernel;
  Dimensions grid;
  Dimensions block;
  u32 dynamic_shared_bytes;
  std::vector<std::byte> parameters;
  u32 number = 0;         ///< From 1.
  u32 first_running = 0;  ///< With programmatic serialisation, launches from this one on may not have ended.
};

/// Throws a Fault that says where it happened, or on deadlock, who waits for what.
void run(Launch& launch);

}  // namespace maskl::emulator
