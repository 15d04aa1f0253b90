// Finds unordered accesses to a block's shared memory with vector clocks, so a race is found whether or not this run's
// schedule loses it. It tells words and warps apart, but not bytes or lanes.
#pragma once

#include <array>
#include <vector>

#include "emulator/machine/base.hpp"

namespace maskl::emulator {

/// Something whose progress a warp can learn of.
struct Agent {
  enum Kind : u8 {
    warp,
    fenced_writes,  ///< A warp's writes, as far as a proxy fence has shown them to the asynchronous units.
    products,       ///< A warp's wgmma groups.
    stores,         ///< A warp's bulk stores.
    barrier,        ///< An mbarrier's phases, and the copies that end on it.
    unfinished = barrier + 2,
    previous_kernel,
  };
  static constexpr u32 most_barriers = (unfinished - barrier) * most_warps;
  static constexpr u32 count = previous_kernel * most_warps + 1;

  constexpr Agent(Kind kind, u32 index = 0) : id(kind * most_warps + index) {}
  u32 id;
};

/// How far each agent is known to have come.
struct Clock {
  std::array<u32, Agent::count> times{};

  u32& operator[](Agent agent) { return times[agent.id]; }
  u32 operator[](Agent agent) const { return times[agent.id]; }
  void learn(const Clock& other);
  void fence_proxies();
};

struct Event {
  Agent agent;
  u32 time;
};

constexpr Event unfinished_copy{Agent::unfinished, 1};

/// TMA and wgmma reach shared memory through the asynchronous proxy.
enum class Proxy : u8 { generic, asynchronous };

class RaceDetector {
 public:
  explicit RaceDetector(u32 bytes) : writes_(bytes / word_bytes + 1) {}

  void read(u32 address, u32 bytes, const Clock& known, Event event, Proxy proxy);
  void write(u32 address, u32 bytes, const Clock& known, Event event, Proxy proxy);
  /// Says when a write that began as `unfinished_copy` has happened.
  void finish_write(u32 address, u32 bytes, Event event);
  /// Whether all these bytes were written, and before now.
  bool is_settled(u32 address, u32 bytes, const Clock& known) const;

 private:
  static constexpr u32 word_bytes = 4;

  void check_writes(u32 address, u32 bytes, const Clock& known, Proxy proxy) const;

  std::vector<u32> writes_;                           ///< For each word, its last write's agent and time.
  std::array<std::vector<u32>, Agent::count> reads_;  ///< For each agent, when it last read each word.
  std::vector<Agent> readers_;
};

}  // namespace maskl::emulator
