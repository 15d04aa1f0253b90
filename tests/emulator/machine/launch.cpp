#include "emulator/machine/launch.hpp"

#include <algorithm>
#include <random>

#include "emulator/machine/block.hpp"
#include "emulator/machine/card.hpp"

namespace maskl::emulator {
namespace {

/// A kernel's registers are unknown before ptxas, so only what it asked for is counted on.
u64 resident_blocks(const Launch& launch) {
  const u32 reserved = card().reserved_shared_bytes();
  const u32 shared = reserved + launch.kernel->static_shared_bytes + launch.dynamic_shared_bytes;
  const u64 fitting = std::min<u64>(card().threads_per_multiprocessor() / volume(launch.block),
                                    (card().shared_bytes + reserved) / std::max(shared, 1U));
  return card().multiprocessors * std::clamp<u64>(fitting, 1, launch.kernel->least_blocks);
}

/// In each round every resident warp has a turn, in random order and at its own pace, which changes now and then.
class Scheduler {
 public:
  explicit Scheduler(Launch& launch) : launch_(launch), random_(card().seed * 1000003 + launch.number) {
    // Other work may hold the rest of the GPU for as long as it likes.
    if (random_() % 4 == 0) resident_ = 1 + random_() % resident_;
  }

  void run() {
    constexpr u32 patience = 10'000;
    for (u32 idle_rounds = 0; replace_blocks();) {
      bool moved = give_turns();
      if (!moved || random_() % 8 == 0) moved |= land_copies();
      idle_rounds = moved ? 0 : idle_rounds + 1;
      if (idle_rounds == patience) report_deadlock();
    }
  }

 private:
  struct Runner {
    Warp* warp;
    u32 pace;
  };

  u32 random_pace() { return 32U << random_() % 8; }

  bool replace_blocks() {
    std::erase_if(runners_, [](const Runner& runner) { return runner.warp->has_exited(); });
    std::erase_if(blocks_, [](const auto& block) { return block->living_warps == 0; });
    while (started_ < volume(launch_.grid) && blocks_.size() < resident_) {
      blocks_.push_back(std::make_unique<Block>(launch_, started_++));
      for (const auto& warp : blocks_.back()->warps) runners_.push_back({warp.get(), random_pace()});
    }
    return !blocks_.empty();
  }

  bool give_turns() {
    std::shuffle(runners_.begin(), runners_.end(), random_);
    bool moved = false;
    for (Runner& runner : runners_) {
      if (random_() % 32 == 0) runner.pace = random_pace();
      moved |= runner.warp->run(runner.pace);
    }
    return moved;
  }

  bool land_copies() {
    bool landed = false;
    for (const auto& block : blocks_) {
      for (u64 count = (block->loads.size() + 3) / 4; count > 0; --count) {
        block->land_load(random_() % block->loads.size());
        landed = true;
      }
    }
    return landed;
  }

  [[noreturn]] void report_deadlock() const {
    std::string report;
    for (const auto& block : blocks_) report += block->describe();
    fault("{} is deadlocked:{}", launch_.kernel->name, report);
  }

  Launch& launch_;
  std::mt19937 random_;
  u64 resident_ = resident_blocks(launch_);
  std::vector<std::unique_ptr<Block>> blocks_;
  std::vector<Runner> runners_;
  u64 started_ = 0;
};

}  // namespace

void run(Launch& launch) { Scheduler(launch).run(); }

}  // namespace maskl::emulator
