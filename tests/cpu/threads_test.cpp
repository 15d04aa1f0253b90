#include "backends/cpu/threads.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <cfenv>
#include <latch>
#include <thread>

#include "support/catch.hpp"

namespace maskl::test {
namespace {

/// Returns only if that many threads really run at once.
void meet(int threads) {
  std::latch all(threads);
  cpu::for_each_task(threads, threads, [&](std::int64_t) { all.arrive_and_wait(); });
}

}  // namespace

TEST_CASE("callers on many threads each get every task done once", "[threads]") {
  std::array<std::atomic<std::int64_t>, 4> sums{};
  {
    std::vector<std::jthread> callers;
    callers.reserve(sums.size());
    for (auto& sum : sums) {
      callers.emplace_back([&sum] {
        for (int round = 0; round < 50; ++round)
          cpu::for_each_task(100, 3, [&](std::int64_t task) { sum += task + 1; });
      });
    }
  }
  for (const auto& sum : sums) CHECK(sum == 50 * 5050);
}

TEST_CASE("a task's exception reaches the caller", "[threads]") {
  const auto fail_once = [](std::int64_t task) {
    if (task == 37) throw Error(ErrorCode::internal, "task 37");
  };
  CHECK(mentions(error_of([&] { cpu::for_each_task(100, 4, fail_once); }), "task 37"));
}

TEST_CASE("tasks round to nearest, and the caller keeps its own mode", "[threads]") {
  std::fesetround(FE_UPWARD);
  std::atomic<int> nearest = 0;
  cpu::for_each_task(20, 2, [&](std::int64_t) { nearest += std::fegetround() == FE_TONEAREST ? 1 : 0; });
  const int after = std::fegetround();
  std::fesetround(FE_TONEAREST);
  CHECK(nearest == 20);
  CHECK(after == FE_UPWARD);
}

TEST_CASE("a forked child has workers of its own", "[threads][fork]") {
  meet(3);
  const pid_t child = ::fork();
  if (child == 0) {
    ::alarm(20);
    meet(3);
    ::_exit(0);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  CHECK(status == 0);
}

}  // namespace maskl::test
