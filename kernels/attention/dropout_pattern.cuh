// Dropout as attention kernels apply it.
#pragma once

#include "abi/dropout.h"
#include "attention/softmax.cuh"

namespace maskl::device {

/// What a pair's weight is multiplied by.
template <bool enabled>
MASKL_INLINE float dropout_factor(const Dropout& dropout, bool survives) {
  return !enabled ? 1 : (survives ? dropout.kept_scale : 0);
}

/// For one sequence and head. When it is not `enabled` it costs nothing.
template <bool enabled>
class DropoutPattern {
 public:
  MASKL_INLINE DropoutPattern(const Dropout& dropout, const Context& c)
      : DropoutPattern(dropout, c, enabled ? dropout_keys(dropout, c.b, c.h) : DropoutKeys{}) {}
  MASKL_INLINE DropoutPattern(const Dropout& dropout, const Context& c, DropoutKeys keys)
      : dropout_(dropout), keys_(keys), b_(c.b), h_(c.h) {}

  MASKL_INLINE u32 query(i32 q) const { return dropout_query_word(keys_, position(dropout_.queries, q)); }
  MASKL_INLINE u32 key(i32 kv) const { return dropout_key_word(keys_, position(dropout_.keys, kv)); }
  MASKL_INLINE bool keeps(u32 query_word, u32 key_word) const {
    return !enabled || dropout_keeps(query_word, key_word, dropout_.threshold);
  }

 private:
  MASKL_INLINE i32 position(const Dropout::Side& side, i32 seen) const {
    return enabled && rows_are_ordered ? position_in(side, b_, h_, seen) : seen;
  }

  const Dropout& dropout_;
  DropoutKeys keys_;
  i32 b_, h_;
};

}  // namespace maskl::device
