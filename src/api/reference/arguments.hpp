// The reference's own reading of Inputs, from what maskl.hpp says that each field means. It shares no code with the
// library's, so that a mistake there cannot hide from the tests.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "compiler/ir/interpreter.hpp"
#include "maskl/maskl.hpp"

namespace maskl::api {

/// Where one token of one head lies: an index for each axis of its tensor but the dim.
using Place = std::vector<std::int64_t>;

/// The element at those indices, or with one too few, the whole row.
double element_of(const Tensor& tensor, const Place& place);
void read_row(std::vector<double>& row, const Tensor& tensor, const Place& place);
/// The same for k or v, which as u8 hold MLA's fp8 rows.
void read_cached_row(std::vector<double>& row, const Tensor& tensor, const Place& place);

/// The inputs are host tensors that the library accepts, and outlive it.
class ReferenceArguments {
 public:
  explicit ReferenceArguments(const Inputs& inputs) : in_(inputs) {}

  std::int64_t sequences() const { return in_.cu_seqlens_q ? in_.cu_seqlens_q->shape[0] - 1 : in_.q.shape[0]; }
  std::int64_t heads() const { return in_.q.shape[1]; }
  std::int64_t kv_head_of(std::int64_t h) const { return h / (heads() / in_.k.shape[1]); }

  /// The first pair of a sequence and head.
  ir::Point first_pair(std::int64_t b, std::int64_t h) const;
  /// In q and whatever is shaped like it.
  Place query_of(const ir::Point& at) const;
  void read_query(std::vector<double>& row, const ir::Point& at) const;
  /// In k and v.
  Place key_of(const ir::Point& at) const;

  /// What multiplies a product of q and k, and a row of v.
  double product_scale(std::int64_t b, std::int64_t h) const;
  double value_scale(std::int64_t b, std::int64_t h) const { return scale_of(in_.v_scale, b, h); }
  /// -inf without sinks.
  double sink(std::int64_t h) const;
  /// What dropout multiplies a pair's weight by.
  double dropout_at(const ir::Point& at) const;

  /// One for each parameter, found by name.
  std::vector<const Value*> bound_to(const std::vector<Parameter>& parameters) const;

 private:
  double scale_of(const std::optional<Value>& scale, std::int64_t b, std::int64_t h) const;

  const Inputs& in_;
};

}  // namespace maskl::api
