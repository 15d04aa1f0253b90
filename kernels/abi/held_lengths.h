// How a plan that was made for a capacity copies a batch's lengths. Host and device code share this file.
#pragma once

#include "abi/faults.h"

namespace maskl::abi {

constexpr i32 holding_threads = 1024;

struct HoldArguments {
  Batch given;
  Batch held;  ///< The capacity, whose arrays are the plan's. Its sequences past those given are idle.
  Reach* reach;
};

MASKL_SHARED void hold_extent(const Axis& given, i32 given_sequences, const Axis& held, i32 b, const Extent& extent) {
  const_cast<i32*>(held.used)[b] = extent.len;
  if (held.offset.data != nullptr) static_cast<i32*>(const_cast<void*>(held.offset.data))[b] = extent.offset;
  if (held.starts == nullptr) return;
  if (b == 0) const_cast<i32*>(held.starts)[0] = start_of(given, 0);
  const_cast<i32*>(held.starts)[b + 1] = start_of(given, b < given_sequences ? b + 1 : given_sequences);
}

/// Returns how far that sequence reaches.
MASKL_SHARED Reach hold_sequence(const HoldArguments& args, i32 b) {
  const Batch& given = args.given;
  Sequence sequence = b < given.sequences ? sequence_of(given, b) : Sequence{};
  if (sequence.q.len == 0) sequence = {};
  hold_extent(given.q, given.sequences, args.held.q, b, sequence.q);
  hold_extent(given.kv, given.sequences, args.held.kv, b, sequence.kv);
  return {sequence.q.len > 0 ? b + 1 : 0, sequence.q.start + sequence.q.len, sequence.kv.start + sequence.kv.len};
}

}  // namespace maskl::abi
