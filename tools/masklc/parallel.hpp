#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <future>
#include <thread>
#include <vector>

namespace masklc {

/// Calls work(begin, end) over [0, count) in pieces of `grain`, on every core. An exception reaches the caller.
template <class Work>
void in_parallel(std::int64_t count, std::int64_t grain, const Work& work) {
  std::atomic<std::int64_t> next = 0;
  const auto drain = [&] {
    for (auto begin = next.fetch_add(grain); begin < count; begin = next.fetch_add(grain)) {
      work(begin, std::min(begin + grain, count));
    }
  };
  const auto threads = std::min<std::int64_t>(std::thread::hardware_concurrency(), (count + grain - 1) / grain);
  std::vector<std::future<void>> others;
  for (std::int64_t thread = 1; thread < threads; ++thread) others.push_back(std::async(std::launch::async, drain));
  drain();
  for (auto& other : others) other.get();
}

}  // namespace masklc
