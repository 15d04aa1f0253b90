// What everything that runs a call on the host shares.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <utility>

#include "compiler/ir/interpreter.hpp"
#include "core/floats.hpp"
#include "runtime/call.hpp"

namespace maskl::runtime {

inline std::int64_t ceil_div(std::int64_t count, std::int64_t size) { return (count + size - 1) / size; }

/// The first pair of a sequence and head.
inline ir::Point first_point(const abi::Batch& batch, std::int64_t b, std::int64_t h) {
  const auto [q, kv] = abi::sequence_of(batch, static_cast<abi::i32>(b));
  return {b,       h,        q.offset, kv.offset, q.offset,    kv.offset,
          q.start, kv.start, q.len,    kv.len,    batch.heads, batch.kv_heads};
}

/// The index of a row's first element. `row` counts from the tensor's first row, not the sequence's.
inline std::int64_t index_of(const Rows& rows, std::int64_t outer, std::int64_t head, std::int64_t row) {
  return outer * rows.outer_stride + head * rows.head_stride + row * rows.row_stride;
}

/// The same for a key or a value, which may be paged. Nothing if its page is out of range.
inline std::optional<std::int64_t> index_of(const Rows& rows, const PageTable& pages, std::int64_t b, std::int64_t head,
                                            std::int64_t row) {
  if (pages.data == nullptr) return index_of(rows, b, head, row);
  const std::int64_t page = pages.data[b * pages.sequence_stride + row / rows.row_count * pages.page_stride];
  if (page < 0 || page >= rows.outer_count) return std::nullopt;
  return index_of(rows, page, head, row % rows.row_count);
}

inline float value_of(const Scales& scales, std::int64_t b, std::int64_t kv_head) {
  return scales.data != nullptr ? scales.data[b * scales.sequence_stride + kv_head * scales.head_stride] : scales.value;
}

inline float value_of(const Sinks& sinks, std::int64_t head) {
  if (sinks.data == nullptr) return -std::numeric_limits<float>::infinity();
  const std::int64_t index = head * sinks.stride;
  return sinks.dtype == DType::f64 ? static_cast<float>(static_cast<const double*>(sinks.data)[index])
                                   : load_float(sinks.data, sinks.dtype, index);
}

/// How many different sequences and heads a value has.
struct Planes {
  std::int64_t sequences = 1;
  std::int64_t heads = 1;

  Planes(const abi::Batch& batch, ir::Uses uses)
      : sequences(same_for_all_sequences(batch, (uses & ir::uses_b) != 0) ? 1 : batch.sequences),
        heads((uses & ir::uses_h) != 0 ? batch.heads : 1) {}

  std::int64_t count() const { return sequences * heads; }
  /// The plane that serves any sequence and head of the batch.
  std::int64_t index_of(std::int64_t b, std::int64_t h) const {
    return (sequences == 1 ? 0 : b) * heads + (heads == 1 ? 0 : h);
  }
  /// A sequence and a head that a plane serves.
  std::pair<std::int64_t, std::int64_t> operator[](std::int64_t plane) const { return {plane / heads, plane % heads}; }
};

/// A block mask in which every block is empty.
inline BlockMask empty_block_mask(const abi::Batch& batch, ir::Uses uses, std::int64_t block_rows,
                                  std::int64_t block_columns) {
  const Planes planes(batch, uses);
  BlockMask mask{planes.sequences, planes.heads, ceil_div(batch.q.max_len, block_rows),
                 ceil_div(batch.kv.max_len, block_columns)};
  mask.blocks.resize(static_cast<std::size_t>(mask.batch * mask.heads * mask.rows * mask.columns));
  return mask;
}

}  // namespace maskl::runtime
