// Where each sequence of a batch lies. Host and device code share this file, so that they agree on its meaning.
#pragma once

#ifdef __CUDACC__
#define MASKL_SHARED __device__ __forceinline__
#else
#define MASKL_SHARED inline
#endif

namespace maskl::abi {

using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

/// Positions lie in [-position_limit, position_limit), so that the difference of two fits 32 bits.
constexpr i32 position_limit = 1 << 30;

/// A sequence with at most this many queries is being decoded.
constexpr i32 max_decode_queries = 16;

struct Offset {
  enum Kind : i32 { constant, array32, array64, align_end };
  const void* data;
  i64 stride;  ///< Elements from one sequence's value to the next; 0 when they share one.
  i32 value;
  Kind kind;
};

/// The queries or the keys of a batch.
struct Axis {
  const i32* starts;  ///< [sequences + 1] when packed, else null.
  const i32* used;    ///< [sequences], or null.
  i32 max_len;
  i32 packed_tokens;
  Offset offset;
};

struct Batch {
  i32 sequences;
  i32 heads;
  i32 kv_heads;
  Axis q;
  Axis kv;
};

struct Extent {
  i32 start;  ///< First token in a packed tensor, else 0.
  i32 len;
  i32 offset;  ///< Position of the first token.
};

struct Sequence {
  Extent q;
  Extent kv;
};

MASKL_SHARED i32 clamped(i64 value, i32 low, i32 high) {
  return static_cast<i32>(value < low ? low : (value > high ? high : value));
}

MASKL_SHARED i32 start_of(const Axis& axis, i32 b) {
  return axis.starts != nullptr ? clamped(axis.starts[b], 0, axis.packed_tokens) : 0;
}

/// The offset that the caller gave, before any clamping. `aligned` is what align_end stands for.
MASKL_SHARED i64 stated_offset(const Axis& axis, i32 b, i64 aligned) {
  const Offset& given = axis.offset;
  i64 offset = given.value;
  if (given.kind == Offset::array32) offset = static_cast<const i32*>(given.data)[b * given.stride];
  if (given.kind == Offset::array64) offset = static_cast<const i64*>(given.data)[b * given.stride];
  if (given.kind == Offset::align_end) offset = aligned;
  return offset;
}

/// Lengths and offsets in the caller's memory are clamped, so that bad ones cannot lead outside a tensor.
MASKL_SHARED Extent extent_of(const Axis& axis, i32 b, i32 end_position) {
  const i32 start = start_of(axis, b);
  i32 len = axis.starts != nullptr ? clamped(start_of(axis, b + 1) - start, 0, axis.max_len) : axis.max_len;
  if (axis.used != nullptr) len = clamped(axis.used[b], 0, len);
  const i64 offset = stated_offset(axis, b, static_cast<i64>(end_position) - len);
  return {start, len, clamped(offset, -position_limit, position_limit - len)};
}

/// One axis may be aligned with the other's end: the queries, or in a transposed batch the keys.
MASKL_SHARED Sequence sequence_of(const Batch& batch, i32 b) {
  const bool keys_follow = batch.kv.offset.kind == Offset::align_end;
  const Extent leader = extent_of(keys_follow ? batch.q : batch.kv, b, 0);
  const Extent follower = extent_of(keys_follow ? batch.kv : batch.q, b, leader.offset + leader.len);
  return keys_follow ? Sequence{leader, follower} : Sequence{follower, leader};
}

MASKL_SHARED i64 tokens_in(const Axis& axis, i32 sequences) {
  return axis.starts != nullptr ? axis.packed_tokens : static_cast<i64>(axis.max_len) * sequences;
}

/// Whether all sequences have the same lengths and offsets, whatever the caller's memory holds.
MASKL_SHARED bool is_uniform(const Axis& axis) {
  return axis.starts == nullptr && axis.used == nullptr && axis.offset.stride == 0;
}

}  // namespace maskl::abi
