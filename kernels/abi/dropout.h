// Which pairs dropout keeps: a function of (seed, b, h, q, kv) alone, so that every pass and back end agrees.
// The work is staged by how often it is done: once for a head, once for a token, and six instructions for a pair.
#pragma once

#include "abi/order.h"

namespace maskl::abi {

struct Dropout {
  const i64* seed_address;  ///< Null when `seed` holds it.
  i64 seed;
  u32 threshold;     ///< The probability of dropping a pair, times 2^32.
  float kept_scale;  ///< 1 / (1 - probability).

  /// In a reordered program, the way from a slot to its position.
  struct Side {
    RowOrder order{};
    i32 offset = 0;
  };
  Side queries{}, keys{};
};

MASKL_SHARED i32 position_in(const Dropout::Side& side, i32 b, i32 h, i32 slot) {
  return side.offset + token_in(side.order, b, h, slot);
}

struct DropoutKeys {
  u32 queries;
  u32 keys;
};

/// SplitMix64's step.
MASKL_SHARED u64 scramble64(u64 x) {
  x += 0x9E3779B97F4A7C15ULL;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL;
  return x ^ (x >> 31);
}

/// MurmurHash3's finaliser. It is one to one, so no two queries of a head, and no two keys, get the same word.
MASKL_SHARED u32 scramble32(u32 x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6BU;
  x = (x ^ (x >> 13)) * 0xC2B2AE35U;
  return x ^ (x >> 16);
}

/// h is the query head.
MASKL_SHARED DropoutKeys dropout_keys(const Dropout& dropout, i32 b, i32 h) {
  const i64 seed = dropout.seed_address != nullptr ? *dropout.seed_address : dropout.seed;
  const u64 head = static_cast<u64>(static_cast<u32>(b)) << 32 | static_cast<u32>(h);
  const u64 keys = scramble64(scramble64(static_cast<u64>(seed)) ^ head);
  return {static_cast<u32>(keys), static_cast<u32>(keys >> 32)};
}

// q and kv are positions. The two sides step differently, or some head's pattern would mirror itself in a diagonal.
MASKL_SHARED u32 dropout_query_word(DropoutKeys head, i32 q) {
  return scramble32(static_cast<u32>(q) * 0x9E3779B1U + head.queries);
}
MASKL_SHARED u32 dropout_key_word(DropoutKeys head, i32 kv) {
  return scramble32(static_cast<u32>(kv) * 0x27D4EB2FU + head.keys);
}

/// A last xorshift would only change low bits, which the comparison all but ignores.
MASKL_SHARED bool dropout_keeps(u32 query_word, u32 key_word, u32 threshold) {
  const u32 x = (query_word ^ key_word) * 0x7FEB352DU;
  return (x ^ (x >> 15)) * 0x846CA68BU >= threshold;
}

}  // namespace maskl::abi
