#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "core/fork.hpp"

namespace maskl {

/// Made by the first thread that asks, while others wait. Later reads take no lock. If making it throws, the next
/// request tries again.
template <class T>
class Lazy {
 public:
  /// `make` returns a std::unique_ptr<T>.
  template <class Make>
  const T& get(Make make) const {
    if (const T* made = ready_.load(std::memory_order_acquire)) return *made;
    const std::lock_guard lock(making_);
    if (!value_) value_ = make();
    ready_.store(value_.get(), std::memory_order_release);
    return *value_;
  }

  bool is_made() const { return ready_.load(std::memory_order_acquire) != nullptr; }

 private:
  mutable std::atomic<const T*> ready_{nullptr};
  mutable Mutex making_;
  mutable std::unique_ptr<T> value_;
};

}  // namespace maskl
