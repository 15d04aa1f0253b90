// Barriers and fences, and the hand-over of registers.
#include <utility>

#include "emulator/instructions/decoders.hpp"
#include "emulator/machine/block.hpp"

namespace maskl::emulator {
namespace {

u32 uniform_value(Warp& warp, Lanes lanes, Reg reg) {
  const u32 value = warp[reg][std::countr_zero(lanes)];
  for_each_lane(lanes, [&](u32 lane) {
    if (static_cast<u32>(warp[reg][lane]) != value) fault("an operand differs between lanes");
  });
  return value;
}

/// Arrives the first time, and stalls until the barrier opens. Then returns its votes.
std::optional<u32> pass(Warp& warp, u32 barrier, const NamedBarrier::Arrival& arrival) {
  if (!warp.is_at_barrier) warp.block.barriers[barrier].arrive(warp, arrival);
  warp.is_at_barrier = arrival.waits && !warp.barrier_votes;
  if (warp.is_at_barrier) warp.stall();
  return std::exchange(warp.barrier_votes, std::nullopt);
}

void decode_named_barrier(Statement& s) {
  s.ignore({"cta", "aligned"});
  s.gather_warp();
  enum Mode : u8 { sync, arrive, reduce };
  const u32 mode = s.take_one({"sync", "arrive", "red"});
  enum Reduction : u8 { count, any, all };
  const u32 reduction = mode == reduce ? s.take_one({"popc", "or", "and"}) : u32{count};
  if (mode == reduce) s.take_type();
  const std::size_t first = mode == reduce ? 1 : 0;
  const Reg threads = s.operands.size() > 1 + 2 * first ? s[first + 1] : s.constant(NamedBarrier::whole_block);
  const Reg result = mode == reduce ? s[0] : sink_register;
  s.emit([=, name = s[first], predicate = s[s.operands.size() - 1]](Warp& warp, Lanes lanes) {
    const u32 barrier = uniform_value(warp, lanes, name);
    const u32 expected = uniform_value(warp, lanes, threads);
    if (barrier >= named_barriers || expected % warp_size != 0) fault("no barrier {} of {} threads", barrier, expected);
    const Lanes ayes = warp.where_true(predicate);
    const u32 votes = std::popcount(lanes & (reduction == all ? ~ayes : ayes));
    if (const auto total = pass(warp, barrier, {expected / warp_size, mode != arrive, true, votes})) {
      warp[result].fill(reduction == count ? *total : u32{(*total != 0) == (reduction == any)});
    }
  });
}

void decode_mbarrier_wait(Statement& s, bool stalls) {
  s.take_one({"parity"});
  s.emit([stalls, done = s[0], base = s[1], offset = s.operand(1).offset, parity = s[2]](Warp& warp, Lanes lanes) {
    Mbarrier& barrier = warp.block.mbarrier(uniform_value(warp, lanes, base) + offset);
    const u32 awaited = uniform_value(warp, lanes, parity);
    if (awaited > 1) fault("{} is not a parity", awaited);
    const Clock* finished = barrier.await(awaited);
    if (finished == nullptr && stalls) return warp.stall(&barrier);
    if (finished != nullptr) warp.known.learn(*finished);
    for_each_lane(lanes, [&](u32 lane) { warp[done][lane] = finished != nullptr ? 1 : 0; });
  });
}

/// Emits action(warp, the barrier's address, the next operand or else 1) for each lane.
template <class Action>
void emit_on_mbarrier(Statement& s, std::size_t index, Action action) {
  const Reg count = s.operands.size() > index + 1 ? s[index + 1] : s.constant(1);
  s.emit([=, base = s[index], offset = s.operand(index).offset](Warp& warp, Lanes lanes) {
    for_each_lane(lanes, [&](u32 lane) { action(warp, warp[base][lane] + offset, warp[count][lane]); });
  });
}

void decode_mbarrier(Statement& s) {
  if (s.take_space() != Space::shared) s.unsupported();
  s.ignore({"b64", "cta"});
  if (const bool stalls = s.take("try_wait"); stalls || s.take("test_wait")) {
    s.ignore({"acquire"});
    decode_mbarrier_wait(s, stalls);
  } else if (s.take("init")) {
    emit_on_mbarrier(s, 0, [](Warp& warp, u32 address, u32 count) { warp.block.create_mbarrier(address, count); });
  } else if (s.take("arrive")) {
    s.ignore({"release"});
    emit_on_mbarrier(s, 1, [expects = s.take("expect_tx")](Warp& warp, u32 address, u32 count) {
      Mbarrier& barrier = warp.block.mbarrier(address);
      if (expects) barrier.expect(count);
      barrier.arrive(warp.publish(), expects ? 1 : count);
    });
  } else {
    s.take_one({"expect_tx"});
    s.ignore({"relaxed"});
    emit_on_mbarrier(s, 0, [](Warp& warp, u32 address, u32 bytes) { warp.block.mbarrier(address).expect(bytes); });
  }
}

void decode_fence(Statement& s) {
  if (!s.take("proxy")) return s.ignore({"sc", "acq_rel", "cta", "gl", "gpu", "sys"});
  s.take_one({"async"});
  if (s.take_space() == Space::global) return;
  s.emit([](Warp& warp, Lanes) {
    warp.known.fence_proxies();
    warp.publish();
  });
}

void decode_register_change(Statement& s) {
  s.ignore({"sync", "aligned", "u32"});
  emit_warpgroup_meeting(s);
  s.emit([grows = s.take_one({"dec", "inc"}) != 0, operand = s[0]](Warp& warp, Lanes) {
    const u32 count = warp[operand][0];
    if (grows ? count < warp.register_count : count > warp.register_count) {
      fault("the warp has {} registers, and cannot go this way to {}", warp.register_count, count);
    }
    const u32 available = warp.block.spare_registers + warp.register_count;
    if (count > available) return warp.stall();
    warp.block.spare_registers = available - count;
    warp.register_count = count;
  });
}

}  // namespace

void emit_warpgroup_meeting(Statement& s) {
  s.gather_warp();
  s.emit([](Warp& warp, Lanes) {
    pass(warp, named_barriers + warp.index / warpgroup_warps, {warpgroup_warps, true, false});
  });
}

bool decode_synchronisation(Statement& s) {
  const std::string_view op = s.opcode;
  if (op == "bar" && s.take("warp")) {
    s.take_one({"sync"});
    s.gather(s[0]);
    s.emit([](Warp&, Lanes) {});
  } else if (op == "bar" || op == "barrier") {
    decode_named_barrier(s);
  } else if (op == "mbarrier") {
    decode_mbarrier(s);
  } else if (op == "fence" || op == "membar") {
    decode_fence(s);
  } else if (op == "setmaxnreg") {
    decode_register_change(s);
  } else if (op == "griddepcontrol") {
    if (s.take_one({"launch_dependents", "wait"}) == 0) return true;
    s.emit([](Warp& warp, Lanes) { warp.known[Agent::previous_kernel] = 1; });
  } else if (op == "nanosleep") {
    s.take_type();
  } else {
    return false;
  }
  return true;
}

}  // namespace maskl::emulator
