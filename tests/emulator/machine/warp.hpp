// Thirty-two threads, each with its own place in the code. Those at the earliest place run together.
#pragma once

#include "emulator/machine/kernel.hpp"
#include "emulator/machine/races.hpp"
#include "emulator/machine/transfer.hpp"

namespace maskl::emulator {

class Block;
class Mbarrier;

struct alignas(64) Row : std::array<u64, warp_size> {};

/// Parameters, constants and local memory are reached by their generic addresses.
enum class Space : u8 { generic, global, shared };
/// `noncoherent` is a read by ld.global.nc.
enum class Access : u8 { read, noncoherent, write, atomic };

class Warp {
 public:
  Warp(Block& of_block, u32 at_index);

  /// Runs up to `budget` instructions. Returns whether it did more than wait.
  bool run(u32 budget);
  bool has_exited() const { return living_ == 0; }
  std::string describe() const;

  // The rest is for operations.
  Row& operator[](Reg reg) { return registers_[static_cast<u32>(reg)]; }
  Lanes where_true(Reg predicate);
  Lanes living() const { return living_; }
  u32 place() const { return place_; }

  void jump(Lanes lanes, u32 target);
  /// The instruction has not run, and is tried again in the next turn.
  void stall(const Mbarrier* awaited = nullptr);
  /// The instruction has run, but may be part of a loop that waits for another warp.
  void yield() { step_ = Step::yielded; }

  /// Checks bounds, alignment and order. `bytes` is a power of two.
  std::byte* locate(Space space, u64 address, u32 bytes, u32 lane, Access access);
  std::byte* locate_global(u64 address, u32 bytes, u32 alignment, Access access);
  std::byte* locate_local(u64 address, u32 bytes, u32 lane);

  Event now() const { return {{Agent::warp, index}, known[{Agent::warp, index}]}; }
  /// What this warp has done so far, for others to learn. What it does next is not included.
  Clock publish();

  Block& block;
  const Kernel& kernel;
  const u32 index;
  Clock known;
  CopyGroups loads;
  CopyGroups stores;
  u32 product_groups = 0;
  u32 register_count;
  bool is_at_barrier = false;
  std::optional<u32> barrier_votes;  ///< Set when that barrier opens.

 private:
  enum class Step : u8 { next, jumped, stalled, yielded };

  void set_special_registers();
  /// Runs these lanes from `place_` until they branch, wait, or come to `limit`.
  void run_together(Lanes lanes, u32 limit, u32& budget);
  bool has_gathered(Reg members, Lanes executing, Lanes present);
  std::byte* locate_shared(u32 address, u32 bytes, Access access);

  std::unique_ptr<Row[]> registers_;
  std::unique_ptr<std::byte[]> local_;
  std::array<u32, warp_size> places_{};
  Lanes living_ = 0;
  u32 place_ = 0;
  Step step_ = Step::next;
  Lanes jumped_ = 0;
  const Mbarrier* awaited_ = nullptr;
};

}  // namespace maskl::emulator
