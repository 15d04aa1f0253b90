// What a plan that was made for a capacity has that others lack: its bounds, and its copies of the lengths.
#pragma once

#include <cstddef>
#include <cstdint>

#include "api/call.hpp"
#include "runtime/held_lengths.hpp"

namespace maskl::api {

class PlanBounds {
 public:
  /// The call has the capacity's shapes.
  explicit PlanBounds(const Call& largest);

  /// Of the copies, which follow the rest of the plan.
  std::size_t held_bytes() const;
  /// Fails unless the call's batch is within the bounds, and laid out as they say.
  void check(const abi::Batch& given) const;
  /// The inputs, with shapes for the q and k that they lack. The result lasts until this thread's next call.
  const Inputs& completed(const Inputs& inputs, const runtime::KernelKey& key) const;

  /// What kernels run on for a call that is within the bounds, if the copies start at `memory`. It points to `held`.
  runtime::Problem problem_of(const Call& call, PlanKind kind, void* memory, runtime::HeldLengths& held) const;
  /// The same for the queries of sizes, which read nothing.
  runtime::Problem sized_problem_of(const Call& call, PlanKind kind, runtime::HeldLengths& held) const;

 private:
  abi::Batch most_;
  std::int64_t page_size_;
};

}  // namespace maskl::api
