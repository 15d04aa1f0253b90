// The shapes of a problem, and how its tensors lie.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "array.hpp"
#include "options.hpp"

namespace masklc {

/// The queries or the keys of a batch.
struct Side {
  Layout layout = Layout::contiguous;
  std::int64_t page_size = 16;
  std::vector<std::int64_t> lengths{};  ///< Of each sequence. Empty if all are as long as they may be.
};

struct Sizes {
  std::int64_t batch = 1, heads = 1, kv_heads = 1, q_len = 0, kv_len = 0, head_dim = 128, value_dim = 128;
  Side queries{}, keys{};

  /// As maskl::Inputs takes them.
  Shape q() const { return shape_of(queries, q_len, heads, head_dim); }
  Shape k() const { return shape_of(keys, kv_len, kv_heads, head_dim); }
  Shape v() const { return shape_of(keys, kv_len, kv_heads, value_dim); }
  Shape out() const { return shape_of(queries, q_len, heads, value_dim); }
  Shape lse() const;

  /// A sequence's queries and keys.
  Extent lengths(std::int64_t sequence) const;
  /// Those of the sequences before it.
  Extent tokens_before(std::int64_t sequence) const;
  std::int64_t pages_for(std::int64_t tokens) const { return (tokens + keys.page_size - 1) / keys.page_size; }

 private:
  Shape shape_of(const Side& side, std::int64_t longest, std::int64_t head_count, std::int64_t dim) const;
};

/// Models hold their tensors as [batch, length, heads, dim], which packed ones are already.
inline Shape tokens_first(Shape shape) {
  if (shape.size() == 4) std::swap(shape[1], shape[2]);
  return shape;
}
inline maskl::Tensor heads_first(const maskl::Tensor& held) { return held.rank == 4 ? held.transposed(1, 2) : held; }

/// From the flags. Without a default, the lengths must be given.
Sizes sizes_of(const Options& options, std::optional<std::int64_t> default_length = {});

}  // namespace masklc
