#include "backends/cpu/threads.hpp"

#include <pthread.h>

#include <algorithm>
#include <cfenv>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>

#include "backends/cpu/cores.hpp"

namespace maskl::cpu {
namespace {

constexpr std::int64_t most_threads = 1024;

struct Job {
  const std::function<void(Tasks&)>& work;
  Tasks tasks;
  int running = 0;
  std::exception_ptr failure{};
};

/// A result must not depend on which thread computed it, or on a mode that the caller left set.
std::exception_ptr work_in_default_mode(Job& job) {
  std::fenv_t saved;
  std::fegetenv(&saved);
  std::fesetenv(FE_DFL_ENV);
  std::exception_ptr failure;
  try {
    job.work(job.tasks);
  } catch (...) {
    failure = std::current_exception();
  }
  std::fesetenv(&saved);
  return failure;
}

class Pool {
 public:
  void run(Job& job, std::size_t helpers) {
    std::unique_lock lock(mutex_);
    grow_to(helpers);
    invitations_.insert(invitations_.end(), helpers, &job);
    for (std::size_t i = 0; i < helpers; ++i) invited_.notify_one();
    take_part(job, lock);
    // A worker that has not started by now would find nothing left to do.
    std::erase(invitations_, &job);
    finished_.wait(lock, [&] { return job.running == 0; });
  }

 private:
  static void take_part(Job& job, std::unique_lock<std::mutex>& lock) {
    ++job.running;
    lock.unlock();
    const std::exception_ptr failure = work_in_default_mode(job);
    lock.lock();
    if (!job.failure) job.failure = failure;
    --job.running;
  }

  void grow_to(std::size_t workers) {
    try {
      for (; workers_ < workers; ++workers_) std::thread(&Pool::serve, this).detach();
    } catch (const std::system_error&) {
      return;  // The system allows no more threads, so those that exist do the work.
    }
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      invited_.wait(lock, [&] { return !invitations_.empty(); });
      Job& job = *invitations_.front();
      invitations_.pop_front();
      take_part(job, lock);
      if (job.running == 0) finished_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable invited_;
  std::condition_variable finished_;
  std::deque<Job*> invitations_;
  std::size_t workers_ = 0;
};

/// Never destroyed. A forked child has none of the workers, and may hold a locked mutex, so it abandons the old pool.
Pool* pool = [] {
  ::pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

}  // namespace

void share_tasks(std::int64_t count, int threads, const std::function<void(Tasks&)>& work) {
  if (count == 0) return;
  Job job{work, Tasks(count)};
  const std::int64_t wanted = count == 1 ? 1 : (threads == 0 ? default_threads() : threads);
  const std::int64_t helpers = std::min({wanted, count, most_threads}) - 1;
  if (helpers == 0) {
    job.failure = work_in_default_mode(job);
  } else {
    pool->run(job, static_cast<std::size_t>(helpers));
  }
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace maskl::cpu
