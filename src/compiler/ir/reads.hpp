// The host's one meaning of each read of a parameter. Tensors are in host memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "compiler/ir/arithmetic.hpp"
#include "maskl/tensor.hpp"

namespace maskl::ir {

using Indices = std::span<const std::int64_t>;

/// The element at an address, in the member that type_of(dtype) uses.
Datum element_at(const void* address, DType dtype);

/// Op::Scalar: a host scalar or a 0-d tensor.
Datum scalar_of(const Value& value);

/// Op::Load, given an index for each axis.
Datum load(const Tensor& tensor, Indices indices);

/// Op::Len, given an index for each of the axes before the one that it measures.
std::int64_t length(const Tensor& tensor, Indices indices);

/// A tensor's last axis.
struct Row {
  const std::byte* data = nullptr;
  std::int64_t length = 0;
  std::int64_t stride_bytes = 0;
  DType dtype = DType::i64;

  /// i lies in [0, length).
  Datum operator[](std::int64_t i) const { return element_at(data + i * stride_bytes, dtype); }
  bool operator==(const Row&) const = default;
};

/// Reads an index for each axis but the last, and ignores any more. A row out of range is empty.
Row row_of(const Tensor& tensor, Indices indices);

/// Op::Count. Entries before `first`, which is not negative, are left out.
std::int64_t count(const Row& row, Datum value, std::int64_t i, std::int64_t first = 0);
/// Op::Segment.
std::int64_t segment(const Row& row, std::int64_t i);
/// Op::In.
bool contains(const Row& row, Datum value);

/// A box is (first, last) for each axis in turn.
std::int64_t box_min(const Tensor& tensor, Indices box);
std::int64_t box_max(const Tensor& tensor, Indices box);
/// `rows` is a box over each axis but the last. These also give up when high is below low.
bool any_in(const Tensor& tensor, Indices rows, std::int64_t low, std::int64_t high);
bool all_in(const Tensor& tensor, Indices rows, std::int64_t low, std::int64_t high);

}  // namespace maskl::ir
