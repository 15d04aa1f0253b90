#include "emulator/machine/races.hpp"

#include <algorithm>
#include <string>

namespace maskl::emulator {
namespace {

constexpr u32 time_bits = 24;

u32 packed(Event event) { return event.agent.id << time_bits | event.time; }
Event unpacked(u32 event) { return {{Agent::warp, event >> time_bits}, static_cast<u32>(event & low_bits(time_bits))}; }
bool precedes(Event event, const Clock& known) { return event.time <= known[event.agent]; }

std::string name_of(Agent agent) {
  const u32 index = agent.id % most_warps;
  switch (agent.id / most_warps) {
    case Agent::warp: return fmt::format("warp {}", index);
    case Agent::products: return fmt::format("a wgmma of warp {}", index);
    case Agent::stores: return fmt::format("a bulk store of warp {}", index);
    case Agent::unfinished: return "a copy that is still in flight";
    default: return "a bulk copy whose mbarrier was not awaited";
  }
}

}  // namespace

void Clock::learn(const Clock& other) {
  for (u32 id = 0; id < Agent::count; ++id) times[id] = std::max(times[id], other.times[id]);
}

void Clock::fence_proxies() {
  for (u32 warp = 0; warp < most_warps; ++warp) (*this)[{Agent::fenced_writes, warp}] = (*this)[{Agent::warp, warp}];
}

void RaceDetector::check_writes(u32 address, u32 bytes, const Clock& known, Proxy proxy) const {
  u32 checked = 0;
  for (u32 word = address / word_bytes; word * word_bytes < address + bytes; ++word) {
    if (writes_[word] == checked) continue;
    checked = writes_[word];
    const Event write = unpacked(checked);
    if (!precedes(write, known)) {
      fault("race on shared address {} with a write by {}", word * word_bytes, name_of(write.agent));
    }
    if (proxy == Proxy::asynchronous && write.agent.id < most_warps &&
        !precedes({{Agent::fenced_writes, write.agent.id}, write.time}, known)) {
      fault("no fence.proxy.async follows the write to shared address {} by {}", word * word_bytes,
            name_of(write.agent));
    }
  }
}

void RaceDetector::read(u32 address, u32 bytes, const Clock& known, Event event, Proxy proxy) {
  check_writes(address, bytes, known, proxy);
  std::vector<u32>& times = reads_[event.agent.id];
  if (times.empty()) {
    times.resize(writes_.size());
    readers_.push_back(event.agent);
  }
  for (u32 word = address / word_bytes; word * word_bytes < address + bytes; ++word) times[word] = event.time;
}

void RaceDetector::write(u32 address, u32 bytes, const Clock& known, Event event, Proxy proxy) {
  if (bytes < word_bytes) return;
  check_writes(address, bytes, known, proxy);
  for (const Agent reader : readers_) {
    const u32* times = &reads_[reader.id][address / word_bytes];
    u32 latest = 0;
    for (u32 i = 0; i < bytes / word_bytes; ++i) latest = std::max(latest, times[i]);
    if (!precedes({reader, latest}, known)) {
      fault("race on shared addresses {} to {} with a read by {}", address, address + bytes - 1, name_of(reader));
    }
  }
  finish_write(address, bytes, event);
}

void RaceDetector::finish_write(u32 address, u32 bytes, Event event) {
  std::fill_n(&writes_[address / word_bytes], bytes / word_bytes, packed(event));
}

bool RaceDetector::is_settled(u32 address, u32 bytes, const Clock& known) const {
  const u32* writes = &writes_[address / word_bytes];
  return std::all_of(writes, writes + bytes / word_bytes,
                     [&](u32 write) { return write != 0 && precedes(unpacked(write), known); });
}

}  // namespace maskl::emulator
