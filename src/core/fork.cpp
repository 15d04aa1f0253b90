#include "core/fork.hpp"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace maskl {
namespace {

constexpr int forking = -1;
/// Far longer than any compile. Before glibc 2.36, a guarded thread that loads a library can be waiting for the fork.
constexpr std::chrono::minutes longest_wait{2};

/// How many threads hold a guard, or `forking`. A fork that is still waiting keeps nobody out, because a guarded
/// thread may itself be waiting for helpers that need guards.
std::atomic<int> guarded_threads{0};
thread_local int depth = 0;

void pause_briefly() { std::this_thread::sleep_for(std::chrono::microseconds(100)); }

// A guarded thread forks only inside a library, as the driver does to run its helper program, and must not wait for
// itself.
void before_fork() {
  if (depth > 0) return;
  const auto deadline = std::chrono::steady_clock::now() + longest_wait;
  for (int none = 0; !guarded_threads.compare_exchange_strong(none, forking); none = 0) {
    if (std::chrono::steady_clock::now() > deadline) return;
    pause_briefly();
  }
  ++depth;  // Other handlers of this fork may call MaskL.
}

void after_fork() {
  if (depth == 0 || guarded_threads != forking) return;
  --depth;
  guarded_threads = 0;
}

[[maybe_unused]] const int registered = ::pthread_atfork(before_fork, after_fork, after_fork);

}  // namespace

void ForkGuard::enter() {
  if (depth++ > 0) return;
  for (;;) {
    int threads = guarded_threads;
    if (threads == forking) {
      pause_briefly();
    } else if (guarded_threads.compare_exchange_weak(threads, threads + 1)) {
      return;
    }
  }
}

void ForkGuard::leave() {
  if (--depth == 0) --guarded_threads;
}

}  // namespace maskl
