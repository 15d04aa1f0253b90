#include "emulator/machine/barriers.hpp"

#include <cstdlib>

#include "emulator/machine/block.hpp"

namespace maskl::emulator {
namespace {

constexpr i64 largest_count = (1 << 20) - 1;

}  // namespace

Mbarrier::Mbarrier(u32 address, Agent agent, u32 arrivals)
    : address_(address), agent_(agent), arrivals_(arrivals), pending_(arrivals) {
  if (arrivals == 0 || arrivals > largest_count) fault("an mbarrier cannot count {} arrivals", arrivals);
}

void Mbarrier::arrive(const Clock& known, u32 count) {
  if (count > pending_) fault("one arrival too many at the {}", describe());
  if (!was_awaited_) fault("nothing has waited for the previous phase of the {}", describe());
  gathered_.learn(known);
  pending_ -= count;
  end_phase_if_due();
}

void Mbarrier::expect(i64 bytes) {
  bytes_ += bytes;
  if (std::abs(bytes_) > largest_count) fault("too many bytes for the {}", describe());
  end_phase_if_due();
}

void Mbarrier::end_phase_if_due() {
  if (pending_ != 0 || bytes_ != 0) return;
  gathered_[agent_] = ++phase_;
  finished_ = gathered_;
  pending_ = arrivals_;
  was_awaited_ = false;
}

const Clock* Mbarrier::await(u32 parity) {
  if (parity == phase_ % 2) return nullptr;
  was_awaited_ = true;
  return &finished_;
}

std::string Mbarrier::describe() const {
  return fmt::format("mbarrier at {}, whose phase {} lacks {} of {} arrivals and {} bytes", address_, phase_, pending_,
                     arrivals_, bytes_);
}

void NamedBarrier::arrive(Warp& warp, const Arrival& arrival) {
  if (arrived_ != 0 && arrival.warps != expected_) fault("warps disagree on how many threads this barrier counts");
  if (has_lane(arrived_, warp.index)) fault("the warp arrives twice before the barrier opens");
  expected_ = arrival.warps;
  arrived_ |= 1U << warp.index;
  votes_ += arrival.votes;
  if (arrival.orders_memory) gathered_.learn(warp.publish());
  if (arrival.waits) waiting_.push_back(&warp);
  open_if_due(warp.block.living_warps);
}

void NamedBarrier::open_if_due(u32 living_warps) {
  if (arrived_ == 0) return;
  if (static_cast<u32>(std::popcount(arrived_)) < (expected_ == whole_block ? living_warps : expected_)) return;
  for (Warp* warp : waiting_) {
    warp->known.learn(gathered_);
    warp->barrier_votes = votes_;
  }
  *this = {};
}

}  // namespace maskl::emulator
