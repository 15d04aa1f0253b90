#include <algorithm>
#include <limits>

#include "abi/merge.h"
#include "api/backends.hpp"
#include "core/fail.hpp"
#include "runtime/arguments/checks.hpp"

namespace maskl {
namespace {

using runtime::Checked;

/// `like` is the first part's out. An lse has its shape without the dim.
Checked checked(std::string_view name, const Tensor& tensor, const Tensor& like, bool is_lse) {
  const Checked result{name, tensor, runtime::check_readable(name, tensor, tensor.device)};
  if (tensor.device != like.device) {
    fail(ErrorCode::argument, "'{}' must be on {}, where first.out is; it is on {}", name,
         runtime::text_of(like.device), runtime::text_of(tensor.device));
  }
  if (is_lse) {
    runtime::check_dtype(name, tensor, {DType::f32});
    runtime::check_sizes(name, tensor, runtime::shape_of(like).first(like.rank - 1), "of first.out without its dim");
  } else {
    runtime::check_dtype(name, tensor, {DType::f16, DType::bf16, DType::f32});
    runtime::check_sizes(name, tensor, runtime::shape_of(like), "of first.out");
  }
  return result;
}

/// Strides that never multiply an index do not matter.
bool is_same_view(const Tensor& one, const Tensor& other) {
  if (one.data != other.data || one.dtype != other.dtype || one.rank != other.rank) return false;
  for (int axis = 0; axis < one.rank; ++axis) {
    if (one.shape[axis] > 1 && one.strides[axis] != other.strides[axis]) return false;
  }
  return true;
}

void check_output(const Checked& output, std::span<const Checked> inputs) {
  runtime::check_writable(output);
  for (const Checked& input : inputs) {
    if (!is_same_view(output.tensor, input.tensor)) runtime::check_apart(output, input);
  }
}

void check_merge(const Outputs& first, const Outputs& second, const Outputs& merged) {
  const Tensor& like = first.out;
  if (!first.lse || !second.lse) fail(ErrorCode::argument, "merge needs the lse of both parts");
  if (like.rank != 3 && like.rank != 4) {
    fail(ErrorCode::argument, "'first.out' must have 4 axes, or 3 when packed; got {}", like.rank);
  }
  runtime::check_device(like.device);
  const std::array inputs{checked("first.out", like, like, false), checked("first.lse", *first.lse, like, true),
                          checked("second.out", second.out, like, false),
                          checked("second.lse", *second.lse, like, true)};
  const Checked out = checked("merged.out", merged.out, like, false);
  check_output(out, inputs);
  if (!merged.lse) return;
  const Checked lse = checked("merged.lse", *merged.lse, like, true);
  check_output(lse, inputs);
  runtime::check_apart(lse, out);
}

/// A packed tensor has two axes of rows, which become the last two of three.
abi::MergeTensor rows_of(const Tensor& tensor, int row_axes) {
  abi::MergeTensor rows{tensor.data, {}, tensor.strides[row_axes], abi::MergeTensor::f32};
  std::copy_n(tensor.strides.begin(), row_axes, std::end(rows.row_strides) - row_axes);
  if (tensor.dtype != DType::f32)
    rows.format = tensor.dtype == DType::f16 ? abi::MergeTensor::f16 : abi::MergeTensor::bf16;
  return rows;
}

abi::MergePart part_of(const Outputs& outputs) {
  const int row_axes = outputs.out.rank - 1;
  return {rows_of(outputs.out, row_axes), rows_of(outputs.lse.value_or(Tensor{}), row_axes)};
}

}  // namespace

void merge(const Outputs& first, const Outputs& second, const Outputs& merged, const RunOptions& options) {
  check_merge(first, second, merged);
  const std::int64_t rows = first.lse->elements();
  if (rows == 0) return;
  if (rows > std::numeric_limits<std::int32_t>::max()) {
    fail(ErrorCode::limit, "merge takes fewer than 2^31 rows; got {}", rows);
  }
  const auto size = [&](int from_end) { return static_cast<abi::u32>(first.out.shape[first.out.rank - from_end]); };
  const abi::MergeArguments arguments{part_of(first),
                                      part_of(second),
                                      part_of(merged),
                                      static_cast<abi::u32>(rows),
                                      size(3),
                                      size(2),
                                      static_cast<abi::i32>(size(1))};
  api::backend_of(first.out.device).merge(arguments, first.out.device, options.stream);
}

}  // namespace maskl
