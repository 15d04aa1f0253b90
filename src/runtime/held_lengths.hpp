// A plan that was made for a capacity holds copies of its batch's lengths, filled up with idle sequences. Kernels run
// on those, so every call has one schedule and one layout. Only the checks around them see the call's own batch.
#pragma once

#include "abi/held_lengths.h"
#include "runtime/call.hpp"

namespace maskl::runtime {

struct HeldLengths {
  abi::Batch given{};  ///< The call's own, with bounds no greater than the capacity's.
  abi::Reach* reach = nullptr;
};

inline const abi::Batch& given_batch(const Problem& problem) {
  return problem.held != nullptr ? problem.held->given : problem.batch;
}

/// A back end's plan() makes the copies before all else.
inline abi::HoldArguments holding_of(const Problem& problem) {
  return {problem.held->given, problem.batch, problem.held->reach};
}

/// `found` is where the plan keeps its own.
inline abi::Stamp stamp_of(const Problem& problem, const abi::u64* found) {
  return {found,
          problem.stamp,
          problem.held != nullptr ? problem.held->reach : nullptr,
          {given_batch(problem).sequences, problem.lengths.q_room, problem.lengths.kv_room}};
}

}  // namespace maskl::runtime
