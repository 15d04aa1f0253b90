// Bad input that only the contents of a tensor show. Host and device code share this file, so that both find the same.
#pragma once

#include "abi/batch.h"

namespace maskl::abi {

enum class Cause : u32 {
  none,
  starts_decrease,
  starts_overrun,
  negative_length,
  past_room,
  past_bound,
  offset_past_limit,
  offset_missing,
  bad_page,
  bad_read,
  row_decreases,
  stale_plan,
  foreign_plan,
};

struct Fault {
  Cause cause = Cause::none;
  /// For lengths and offsets, 0 for the queries and 1 for the keys. For a parameter, the number of its name.
  u32 subject = 0;
  i32 sequence = 0;
};

constexpr u32 owner_bits = 8;
constexpr u32 subject_bits = 20;

/// The word of host memory in which a device leaves a fault. `owner` tells it from the word's earlier users, whose
/// graphs may still be replayed.
struct Report {
  u64* word;
  u32 owner;
};

MASKL_SHARED u64 word_of(const Fault& fault, u32 owner) {
  const u32 high = (static_cast<u32>(fault.cause) << subject_bits | fault.subject) << owner_bits | owner;
  return static_cast<u64>(high) << 32 | static_cast<u32>(fault.sequence);
}

MASKL_SHARED Fault fault_of(u64 word, u32 owner) {
  const auto high = static_cast<u32>(word >> 32);
  if (high % (1U << owner_bits) != owner) return {};
  return {static_cast<Cause>(high >> owner_bits >> subject_bits), (high >> owner_bits) % (1U << subject_bits),
          static_cast<i32>(word)};
}

/// How far a batch reaches into its call's tensors. Rows are a packed tensor's tokens, and else those of one sequence.
struct Reach {
  i32 sequences;
  i32 q_rows;
  i32 kv_rows;
};

/// A plan that outlives its call starts with a digest of all that decides its layout. A graph may be replayed over
/// memory that was since planned in another way, and then must follow nothing that it finds there.
struct Stamp {
  const u64* found;  ///< Null for a plan that the call made itself.
  u64 expected;
  /// A plan for a capacity is also foreign to a call whose tensors lack the room for its latest batch.
  const Reach* needed = nullptr;
  Reach room{};
};

MASKL_SHARED bool is_foreign(const Stamp& stamp) {
  if (stamp.found == nullptr) return false;
  const bool differs = *stamp.found != stamp.expected;
  if (stamp.needed == nullptr) return differs;
  const Reach needed = *stamp.needed;
  return differs || needed.sequences > stamp.room.sequences || needed.q_rows > stamp.room.q_rows ||
         needed.kv_rows > stamp.room.kv_rows;
}

/// What a batch's lengths must keep to, besides each axis's max_len.
struct LengthRules {
  i32 q_room;  ///< The tokens that one sequence could have, if no bound were given.
  i32 kv_room;
  bool must_match;  ///< The text relates queries to keys, and no q_offset says how they line up.
};

/// The length that the caller's memory states, before any clamping.
MASKL_SHARED i64 stated_length(const Axis& axis, i32 b) {
  if (axis.used != nullptr) return axis.used[b];
  return axis.starts != nullptr ? static_cast<i64>(axis.starts[b + 1]) - axis.starts[b] : axis.max_len;
}

MASKL_SHARED Cause fault_in_length(const Axis& axis, i32 room, i32 b) {
  if (axis.starts != nullptr) {
    if (axis.starts[b] < 0 || axis.starts[b + 1] > axis.packed_tokens) return Cause::starts_overrun;
    room = axis.starts[b + 1] - axis.starts[b];
  }
  const i64 length = stated_length(axis, b);
  if (length < 0) return Cause::negative_length;
  if (length > room) return Cause::past_room;
  return length > axis.max_len ? Cause::past_bound : Cause::none;
}

/// An offset that passes its limit is one that clamping has changed.
MASKL_SHARED Fault fault_in_sequence(const Batch& batch, const LengthRules& rules, i32 b) {
  const auto decreases = [&](const Axis& axis) {
    return axis.starts != nullptr && axis.starts[b + 1] < axis.starts[b];
  };
  if (decreases(batch.q)) return {Cause::starts_decrease, 0, b};
  if (decreases(batch.kv)) return {Cause::starts_decrease, 1, b};
  // Nothing else of an idle slot is used.
  if (stated_length(batch.q, b) == 0) return {};
  if (const Cause cause = fault_in_length(batch.q, rules.q_room, b); cause != Cause::none) return {cause, 0, b};
  if (const Cause cause = fault_in_length(batch.kv, rules.kv_room, b); cause != Cause::none) return {cause, 1, b};

  const Sequence sequence = sequence_of(batch, b);
  const Extent &q = sequence.q, &kv = sequence.kv;
  if (stated_offset(batch.kv, b, 0) != kv.offset) return {Cause::offset_past_limit, 1, b};
  if (stated_offset(batch.q, b, static_cast<i64>(kv.offset) + kv.len - q.len) != q.offset) {
    return {Cause::offset_past_limit, 0, b};
  }
  if (rules.must_match && q.len != kv.len && kv.len != 0) return {Cause::offset_missing, 0, b};
  return {};
}

/// Starts that decrease also misplace other sequences' tiles, and a plan serves all sequences.
MASKL_SHARED bool spoils_the_batch(Cause cause) {
  return cause == Cause::starts_decrease || cause == Cause::stale_plan || cause == Cause::foreign_plan;
}

}  // namespace maskl::abi
