// Which keys an entry of a list names, in `(kv + shift) // size in list`. Host and device code share this file.
#pragma once

#include "abi/batch.h"

namespace maskl::abi {

/// Rows of a sequence's keys: from `first` up to, but not including, `end`.
struct KeyRun {
  i32 first;
  i32 end;
};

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
