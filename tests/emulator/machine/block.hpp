// What a block's warps share.
#pragma once

#include <deque>

#include "emulator/machine/barriers.hpp"
#include "emulator/machine/launch.hpp"
#include "emulator/machine/warp.hpp"

namespace maskl::emulator {

constexpr u32 warpgroup_warps = 4;
constexpr u32 named_barriers = 16;

class Block {
 public:
  struct Load {
    Transfer transfer;
    Mbarrier* barrier;
  };

  Block(Launch& of_launch, u64 at_index);

  /// Checks bounds and alignment, but not order.
  std::byte* shared_at(u32 address, u32 bytes, u32 alignment) {
    if (address < shared_begin_ || u64{address} + bytes > shared_end_ || (address & (alignment - 1)) != 0) {
      refuse(address, bytes, alignment);
    }
    return shared.get() + address;
  }

  void create_mbarrier(u32 address, u32 arrivals);
  Mbarrier& mbarrier(u32 address);
  void land_load(std::size_t which);
  void note_exit();
  std::string describe() const;

  Launch& launch;
  const u64 index;

 private:
  [[noreturn]] void refuse(u32 address, u32 bytes, u32 alignment) const;

  u32 shared_begin_;
  u32 shared_end_;
  std::deque<Mbarrier> mbarriers_;

 public:
  const std::unique_ptr<std::byte[]> shared;
  RaceDetector races;
  /// After the named ones, one at which each warpgroup gathers.
  std::array<NamedBarrier, named_barriers + most_warps / warpgroup_warps> barriers;
  std::vector<Load> loads;  ///< Bulk copies in flight.
  std::vector<std::unique_ptr<Warp>> warps;
  u32 living_warps;
  u32 spare_registers = 0;  ///< For each lane: what setmaxnreg has given up.
};

}  // namespace maskl::emulator
