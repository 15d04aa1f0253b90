#include "api/status.hpp"

#include <algorithm>
#include <bit>

#include "api/backends.hpp"
#include "api/state.hpp"
#include "core/fail.hpp"

namespace maskl {
namespace detail {

void StatusState::raise_before_call() {
  if (!raised_by_calls) return;
  mailbox.raise_pending();
  if (!follows_) return;
  const std::scoped_lock lock(following_);
  for (const std::weak_ptr<StatusState>& each : followed_) {
    if (const auto other = each.lock(); other && other->raised_by_calls) other->mailbox.raise_pending();
  }
}

void StatusState::follow(const std::shared_ptr<StatusState>& other) {
  if (other.get() == this) return;
  const std::scoped_lock lock(following_);
  std::erase_if(followed_,
                [&](const std::weak_ptr<StatusState>& each) { return each.expired() || each.lock() == other; });
  followed_.push_back(other);
  follows_ = true;
}

std::vector<std::shared_ptr<StatusState>> StatusState::followed() {
  std::vector<std::shared_ptr<StatusState>> living;
  if (!follows_) return living;
  const std::scoped_lock lock(following_);
  for (const std::weak_ptr<StatusState>& each : followed_) {
    if (auto other = each.lock()) living.push_back(std::move(other));
  }
  return living;
}

runtime::Queue begin_call(const AttentionState& attention, const PlanState* plan, const RunOptions& options) {
  runtime::Queue queue = api::queue_of(options.stream, options.threads);
  const auto& own = Access::state_of(options.status ? *options.status : attention.status);
  const auto& reported_to = plan != nullptr ? Access::state_of(plan->status) : own;
  own->raise_before_call();
  if (reported_to != own) {
    own->follow(reported_to);
    reported_to->raise_before_call();
  }
  queue.mailbox = &reported_to->mailbox;
  return queue;
}

const std::shared_ptr<StatusState>& Access::state_of(const Status& status) {
  if (!status.state_) fail(ErrorCode::argument, "this Status was moved from");
  return status.state_;
}

}  // namespace detail

Status::Status(bool raised_by_calls) : state_(std::make_shared<detail::StatusState>(raised_by_calls)) {}

void Status::poll() const {
  detail::Access::state_of(*this)->mailbox.raise_pending();
  for (const auto& other : state_->followed()) other->mailbox.raise_pending();
}

void Status::check() const {
  std::uint64_t gpus = detail::Access::state_of(*this)->mailbox.reporters();
  for (const auto& other : state_->followed()) gpus |= other->mailbox.reporters();
  for (; gpus != 0; gpus &= gpus - 1) {
    const Device gpu = Device::cuda(std::countr_zero(gpus));
    api::backend_of(gpu).synchronize(gpu);
  }
  poll();
}

}  // namespace maskl
