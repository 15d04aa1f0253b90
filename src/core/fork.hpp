// A forked child has only the thread that forked. A lock that another thread held, in MaskL or inside LLVM or NVRTC,
// would stay locked there for ever. So fork() waits until no thread is in a part that may hold one.
#pragma once

#include <mutex>

namespace maskl {

/// While one lives, fork() on any other thread waits. They nest. Call no code of the user's under one.
class ForkGuard {
 public:
  ForkGuard() { enter(); }
  ~ForkGuard() { leave(); }
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;

 private:
  friend class Mutex;
  static void enter();
  static void leave();
};

/// A mutex that no forked child finds locked.
class Mutex {
 public:
  void lock() {
    ForkGuard::enter();
    mutex_.lock();
  }

  bool try_lock() {
    ForkGuard::enter();
    if (mutex_.try_lock()) return true;
    ForkGuard::leave();
    return false;
  }

  void unlock() {
    mutex_.unlock();
    ForkGuard::leave();
  }

 private:
  std::mutex mutex_;
};

}  // namespace maskl
