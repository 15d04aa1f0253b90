// What lies behind a Status.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "core/fork.hpp"
#include "maskl/maskl.hpp"
#include "runtime/faults.hpp"

namespace maskl::detail {

struct StatusState {
  explicit StatusState(bool is_raised_by_calls) : raised_by_calls(is_raised_by_calls) {}

  /// What each call does first.
  void raise_before_call();
  /// A call reports to its plan's status, which is another if another Attention made the plan. This one then also
  /// raises what that one receives.
  void follow(const std::shared_ptr<StatusState>& other);
  std::vector<std::shared_ptr<StatusState>> followed();

  const bool raised_by_calls;
  runtime::Mailbox mailbox;

 private:
  std::atomic<bool> follows_{false};
  Mutex following_;
  std::vector<std::weak_ptr<StatusState>> followed_;
};

}  // namespace maskl::detail
