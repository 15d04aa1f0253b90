// What the checks around attention share between host and device: fingerprints, and the rows that a sequence claims.
#pragma once

#include "abi/dropout.h"
#include "abi/faults.h"

namespace maskl::abi {

/// A table too large to be read at every call is judged by this many of its elements.
constexpr u32 fingerprint_samples = 1 << 16;

/// The most elements that a table may have to be read whole: a few for each row of the batch.
MASKL_SHARED u32 most_read_whole(const Batch& batch) {
  constexpr i32 least = 1 << 18;
  constexpr i32 most = 1 << 22;
  const i64 queries = clamped(tokens_in(batch.q, batch.sequences), 0, most);
  return clamped(4 * (queries * batch.heads + tokens_in(batch.kv, batch.sequences)), least, most);
}

/// Picks the elements of one table that its fingerprint covers. An axis of stride 0 counts once.
class Sampler {
 public:
  MASKL_SHARED void add_axis(i64 size, i64 stride) {
    constexpr i64 plenty = 1LL << 31;
    elements_ *= stride == 0 && size > 0 ? 1 : size;
    if (elements_ > plenty) elements_ = plenty;
  }
  MASKL_SHARED void limit_to(u32 most) { is_whole_ = elements_ <= most; }
  MASKL_SHARED u32 count() const { return is_whole_ ? static_cast<u32>(elements_) : fingerprint_samples; }

  MASKL_SHARED u32 number_of(u32 sample) const { return is_whole_ ? sample : scramble32(sample); }
  /// How far along an axis an element lies. `rest` starts as its number, and is given each axis from the last.
  MASKL_SHARED i64 step(u32& rest, i64 size, i64 stride) const {
    if (stride == 0) size = 1;
    const u32 above = rest / static_cast<u32>(size);
    const u32 index = rest - above * static_cast<u32>(size);
    // A sample's number may have fewer bits than the table's.
    rest = above + rest * (is_whole_ ? 0 : 0x9E3779B1U);
    return index * stride;
  }

 private:
  i64 elements_ = 1;
  bool is_whole_ = true;
};

/// A fingerprint is a sum of these, so its parts may be added in any order.
MASKL_SHARED u64 fingerprint_term(u32 table, u32 element, u64 bits) {
  return scramble64(bits + (static_cast<u64>(table) << 32 | element) * 0xD6E8FEB86659FD93ULL);
}

/// The lengths and offsets are table 0.
MASKL_SHARED u64 fingerprint_of_sequence(const Batch& batch, i32 b) {
  const Sequence sequence = sequence_of(batch, b);
  const auto both = [](i32 high, i32 low) {
    return static_cast<u64>(static_cast<u32>(high)) << 32 | static_cast<u32>(low);
  };
  // An idle slot's entries may change freely, and a plan for a capacity has more such slots than its calls.
  if (sequence.q.len == 0) return 0;
  const u64 starts = scramble64(both(sequence.q.start, sequence.kv.start));
  const u64 lengths = scramble64(starts ^ both(sequence.q.len, sequence.kv.len));
  return fingerprint_term(0, b, lengths ^ both(sequence.q.offset, sequence.kv.offset));
}

/// Rows of a tensor, from `first` up to `end`.
struct RowRange {
  i32 first;
  i32 end;
};

/// All the rows that are set aside for a sequence. `room` is that of LengthRules.
MASKL_SHARED RowRange room_of(const Axis& axis, i32 room, i32 b) {
  return axis.starts != nullptr ? RowRange{start_of(axis, b), start_of(axis, b + 1)} : RowRange{0, room};
}

/// Those of them that the caller says are in use, whatever the bounds. A length that makes no sense claims all.
MASKL_SHARED RowRange claimed_by(const Axis& axis, i32 room, i32 b) {
  const RowRange all = room_of(axis, room, b);
  const i64 length = stated_length(axis, b);
  return length < 0 || length > all.end - all.first ? all : RowRange{all.first, all.first + static_cast<i32>(length)};
}

}  // namespace maskl::abi
