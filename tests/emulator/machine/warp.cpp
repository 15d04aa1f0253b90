#include "emulator/machine/warp.hpp"

#include <algorithm>

#include "emulator/machine/block.hpp"
#include "emulator/machine/card.hpp"
#include "emulator/machine/memory.hpp"

namespace maskl::emulator {
namespace {

constexpr auto lane_bits = [] {
  std::array<Lanes, warp_size> bits{};
  for (u32 lane = 0; lane < warp_size; ++lane) bits[lane] = 1U << lane;
  return bits;
}();

/// Written so that it vectorises.
template <class Test>
Lanes lanes_where(Test test) {
  Lanes lanes = 0;
  for (u32 lane = 0; lane < warp_size; ++lane) lanes |= lane_bits[lane] & -static_cast<Lanes>(test(lane));
  return lanes;
}

u32 earliest(const std::array<u32, warp_size>& places, Lanes lanes) {
  u32 least = exited;
  for (u32 lane = 0; lane < warp_size; ++lane) {
    least = std::min(least, places[lane] | -static_cast<u32>((lanes & lane_bits[lane]) == 0));
  }
  return least;
}

void set_places(std::array<u32, warp_size>& places, Lanes lanes, u32 place) {
  for (u32 lane = 0; lane < warp_size; ++lane) places[lane] = (lanes & lane_bits[lane]) != 0 ? place : places[lane];
}

}  // namespace

Warp::Warp(Block& of_block, u32 at_index)
    : block(of_block),
      kernel(*block.launch.kernel),
      index(at_index),
      register_count(registers_per_multiprocessor / (kernel.most_threads * kernel.least_blocks) / 8 * 8),
      registers_(std::make_unique_for_overwrite<Row[]>(kernel.registers)),
      local_(fresh_bytes(u64{warp_size} * kernel.local_bytes)),
      living_(low_bits(volume(block.launch.block) - index * warp_size)) {
  for (u32 reg = 0; reg < kernel.registers; ++reg) registers_[reg].fill(poison);
  for (const auto& [reg, value] : kernel.constants) (*this)[reg].fill(value);
  set_special_registers();
  set_places(places_, ~living_, exited);
  known[{Agent::warp, index}] = 1;
  known[Agent::previous_kernel] = block.launch.first_running == block.launch.number ? 1 : 0;
}

void Warp::set_special_registers() {
  const Launch& launch = block.launch;
  for (u32 lane = 0; lane < warp_size; ++lane) {
    u32 reg = 0;
    for (const Dimensions& three : {position_in(launch.block, index * warp_size + lane), launch.block,
                                    position_in(launch.grid, block.index), launch.grid}) {
      for (const u32 value : three) registers_[reg++][lane] = value;
    }
    for (const u64 value : {u64{lane}, low_bits(lane), low_bits(lane + 1), u64{0}}) registers_[reg++][lane] = value;
  }
}

Lanes Warp::where_true(Reg predicate) {
  const Row& row = (*this)[predicate];
  return lanes_where([&](u32 lane) { return row[lane] & 1; });
}

void Warp::jump(Lanes lanes, u32 target) {
  set_places(places_, lanes, target);
  if (target == exited) living_ &= ~lanes;
  jumped_ |= lanes;
  step_ = Step::jumped;
}

void Warp::stall(const Mbarrier* awaited) {
  step_ = Step::stalled;
  if (awaited != nullptr) awaited_ = awaited;
}

Clock Warp::publish() {
  const Clock published = known;
  ++known[{Agent::warp, index}];
  return published;
}

bool Warp::has_gathered(Reg members, Lanes executing, Lanes present) {
  const Row& masks = (*this)[members];
  Lanes wanted = 0;
  for (u32 lane = 0; lane < warp_size; ++lane) wanted |= (executing & lane_bits[lane]) != 0 ? masks[lane] : 0;
  if ((executing & ~wanted) != 0) fault("lanes {:#x} are not in the member mask", executing & ~wanted);
  return (wanted & living_ & ~present) == 0;
}

void Warp::run_together(Lanes lanes, u32 limit, u32& budget) {
  step_ = Step::next;
  jumped_ = 0;
  while (step_ == Step::next && place_ < limit && budget > 0) {
    const Instruction& instruction = kernel.code[place_];
    Lanes executing = lanes;
    if (instruction.guard) executing &= where_true(*instruction.guard) ^ (instruction.guard_is_negated ? all_lanes : 0);
    if (instruction.members && !has_gathered(*instruction.members, executing, lanes)) {
      stall();
    } else if (executing != 0) {
      instruction.operation->run(*this, executing);
    }
    if (step_ == Step::stalled) break;
    ++place_;
    --budget;
  }
  set_places(places_, lanes & ~jumped_, place_);
}

bool Warp::run(u32 budget) {
  const u32 whole_budget = budget;
  bool yielded = false;
  awaited_ = nullptr;
  try {
    for (Lanes resting = 0; budget > 0 && (living_ & ~resting) != 0;) {
      place_ = earliest(places_, ~resting);
      const Lanes lanes = lanes_where([&](u32 lane) { return places_[lane] == place_; });
      const Lanes ahead = lanes_where([&](u32 lane) { return places_[lane] > place_; });
      run_together(lanes, earliest(places_, ahead), budget);
      yielded |= step_ == Step::yielded;
      resting = step_ == Step::stalled || step_ == Step::yielded ? resting | lanes : resting & ~lanes;
    }
    if (has_exited()) {
      --place_;
      if (!stores.empty()) fault("the warp exits before its bulk stores have read their source");
      block.note_exit();
    }
  } catch (const Fault& cause) {
    fault("{}, block {}, warp {}, at {}: {}", kernel.name, block.index, index, kernel.describe(place_), cause.what());
  }
  return budget != whole_budget && !yielded;
}

std::string Warp::describe() const {
  std::string text;
  for (Lanes rest = living_; rest != 0;) {
    const u32 place = earliest(places_, rest);
    const Lanes lanes = lanes_where([&](u32 lane) { return places_[lane] == place; });
    text += fmt::format("\n  warp {}, lanes {:#x}, at {}", index, lanes, kernel.describe(place));
    rest &= ~lanes;
  }
  return awaited_ != nullptr ? text + ", for the " + awaited_->describe() : text;
}

}  // namespace maskl::emulator
