#include "emulator/machine/block.hpp"

#include "emulator/machine/card.hpp"
#include "emulator/machine/memory.hpp"

namespace maskl::emulator {

Block::Block(Launch& of_launch, u64 at_index)
    : launch(of_launch),
      index(at_index),
      shared_begin_(card().reserved_shared_bytes()),
      shared_end_(shared_begin_ + launch.kernel->static_shared_bytes + launch.dynamic_shared_bytes),
      shared(fresh_bytes(shared_end_)),
      races(shared_end_),
      living_warps(round_up(volume(launch.block), warp_size) / warp_size) {
  for (u32 warp = 0; warp < living_warps; ++warp) warps.push_back(std::make_unique<Warp>(*this, warp));
}

void Block::refuse(u32 address, u32 bytes, u32 alignment) const {
  if (address % alignment != 0) fault("shared address {} is not a multiple of {}", address, alignment);
  fault("access to {} bytes at shared address {}, outside {} to {}", bytes, address, shared_begin_, shared_end_);
}

void Block::create_mbarrier(u32 address, u32 arrivals) {
  shared_at(address, sizeof(u64), sizeof(u64));
  const auto count = static_cast<u32>(mbarriers_.size());
  if (count == Agent::most_barriers) fault("the emulator has only {} mbarriers for a block", count);
  mbarriers_.emplace_front(address, Agent(Agent::barrier, count), arrivals);
}

Mbarrier& Block::mbarrier(u32 address) {
  for (Mbarrier& barrier : mbarriers_) {
    if (barrier.address() == address) return barrier;
  }
  fault("no mbarrier was initialised at shared address {}", address);
}

void Block::land_load(std::size_t which) {
  std::swap(loads[which], loads.back());
  const auto& [transfer, barrier] = loads.back();
  transfer.finish_load(shared.get());
  races.finish_write(transfer.shared, transfer.bytes, barrier->end_of_phase());
  barrier->expect(-i64{transfer.bytes});
  loads.pop_back();
}

void Block::note_exit() {
  --living_warps;
  if (living_warps == 0 && !loads.empty()) fault("the block ends with a bulk copy to its shared memory in flight");
  for (NamedBarrier& barrier : barriers) barrier.open_if_due(living_warps);
}

std::string Block::describe() const {
  std::string text = fmt::format("\nblock {}", index);
  for (const auto& warp : warps) text += warp->describe();
  return text;
}

}  // namespace maskl::emulator
