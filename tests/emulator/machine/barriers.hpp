// A block's two kinds of barrier. Each carries what its arrivals knew to those who wait for it.
#pragma once

#include <vector>

#include "emulator/machine/races.hpp"

namespace maskl::emulator {

class Warp;

class Mbarrier {
 public:
  Mbarrier(u32 address, Agent agent, u32 arrivals);

  u32 address() const { return address_; }
  void arrive(const Clock& known, u32 count);
  /// Bytes that are promised, or with a negative count, delivered.
  void expect(i64 bytes);
  Event end_of_phase() const { return {agent_, phase_ + 1}; }
  /// Null unless the phase before the current one has this parity.
  const Clock* await(u32 parity);
  std::string describe() const;

 private:
  void end_phase_if_due();

  u32 address_;
  Agent agent_;
  u32 arrivals_;
  u32 pending_;
  i64 bytes_ = 0;
  u32 phase_ = 0;
  bool was_awaited_ = true;  ///< The phase before the current one.
  Clock gathered_;
  Clock finished_;
};

/// What `bar` uses. It counts whole warps.
class NamedBarrier {
 public:
  /// Stands for all the warps that have not exited.
  static constexpr u32 whole_block = 0;

  struct Arrival {
    u32 warps;
    bool waits;
    bool orders_memory = true;
    u32 votes = 0;
  };
  void arrive(Warp& warp, const Arrival& arrival);
  void open_if_due(u32 living_warps);

 private:
  u32 expected_ = 0;
  u32 arrived_ = 0;
  u32 votes_ = 0;
  std::vector<Warp*> waiting_;
  Clock gathered_;
};

}  // namespace maskl::emulator
