// Which keys an entry of a list names, in `(kv + shift) // size in list`. Host and device code share this file.
#pragma once

#include "abi/batch.h"

namespace maskl::abi {

/// Rows of a sequence's keys: from `first` up to, but not including, `end`.
struct KeyRun {
  i32 first;
  i32 end;
};

/// The least run that holds both. Either may be empty.
MASKL_SHARED KeyRun hull_of(KeyRun a, KeyRun b) {
  if (a.first == a.end || b.first == b.end) return a.first == a.end ? b : a;
  return {a.first < b.first ? a.first : b.first, a.end > b.end ? a.end : b.end};
}

/// The values of `(kv + shift) // size` over a sequence's keys, for a size above 0.
struct BlockRange {
  i64 first;
  i32 count;
};
MASKL_SHARED BlockRange blocks_over(i64 shift, i32 size, const Extent& keys) {
  const i64 position = keys.offset + shift;
  const i64 first = position / size - (position % size < 0 ? 1 : 0);
  return {first, keys.len > 0 ? static_cast<i32>((position - first * size + keys.len - 1) / size + 1) : 0};
}

/// Empty if the entry names none of these keys. Any entry and any size will do, and different entries share no key.
MASKL_SHARED KeyRun keys_named(i64 entry, i64 shift, i64 size, const Extent& keys) {
  // No shifted position reaches this, so all larger sizes divide alike.
  constexpr i64 beyond = 1LL << 33;
  if (size == 0) return {0, entry == 0 ? keys.len : 0};
  const i64 width = size < -beyond || size > beyond ? beyond : (size < 0 ? -size : size);
  const i64 most = width <= 1 << 16 ? beyond : beyond >> 16;
  if (entry < -most || entry > most) return {0, 0};
  const i64 first = (size > 0 ? entry * width : 1 - (entry + 1) * width) - shift - keys.offset;
  return {clamped(first, 0, keys.len), clamped(first + width, 0, keys.len)};
}

}  // namespace maskl::abi
