// The emulated GPU, as the environment chooses it.
#pragma once

#include "emulator/machine/base.hpp"

namespace maskl::emulator {

struct Card {
  u32 capability;  ///< 10 * major + minor
  u32 multiprocessors;
  u32 shared_bytes;  ///< The most that a block can opt in to.
  u32 l2_bytes;      ///< Only reported. It is small, so that short sequences are scheduled as long ones are.
  u32 seed;

  /// From sm_80 on, the system keeps a block's first kibibyte of shared memory.
  u32 reserved_shared_bytes() const { return capability >= 80 ? 1024 : 0; }
  u32 threads_per_multiprocessor() const { return capability == 75 ? 1024 : (capability % 10 == 0 ? 2048 : 1536); }
};

constexpr u32 default_shared_bytes = 48 << 10;
constexpr u32 registers_per_multiprocessor = 64 << 10;
constexpr u64 memory_bytes = u64{16} << 30;

const Card& card();

}  // namespace maskl::emulator
