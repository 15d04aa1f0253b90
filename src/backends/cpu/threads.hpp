// One pool of worker threads for the process. Many threads may use it at once, and a forked child gets a new one.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>

namespace maskl::cpu {

/// Hands out each number from 0 to count - 1 once, in order.
class Tasks {
 public:
  explicit Tasks(std::int64_t count) : count_(count) {}

  std::optional<std::int64_t> next() {
    const std::int64_t task = next_.fetch_add(1, std::memory_order_relaxed);
    return task < count_ ? std::optional(task) : std::nullopt;
  }

 private:
  std::int64_t count_;
  std::atomic<std::int64_t> next_{0};
};

/// Calls `work` on up to `threads` threads (0: default_threads), the caller's among them, with the default rounding and
/// subnormals. Each call takes tasks until none is left. The first exception is thrown once all calls have returned.
void share_tasks(std::int64_t count, int threads, const std::function<void(Tasks&)>& work);

inline void for_each_task(std::int64_t count, int threads, const std::function<void(std::int64_t)>& work) {
  share_tasks(count, threads, [&](Tasks& tasks) {
    while (const std::optional<std::int64_t> task = tasks.next()) work(*task);
  });
}

}  // namespace maskl::cpu
