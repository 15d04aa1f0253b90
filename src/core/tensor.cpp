#include "maskl/tensor.hpp"

#include <algorithm>
#include <utility>

#include "core/fail.hpp"

namespace maskl {
namespace {

struct DTypeInfo {
  const char* name;
  std::size_t bytes;
};

const DTypeInfo& info_of(DType dtype) {
  static constexpr std::array<DTypeInfo, 12> table{{{"bool", 1},
                                                    {"u8", 1},
                                                    {"i8", 1},
                                                    {"i16", 2},
                                                    {"i32", 4},
                                                    {"i64", 8},
                                                    {"f16", 2},
                                                    {"bf16", 2},
                                                    {"f32", 4},
                                                    {"f64", 8},
                                                    {"e4m3", 1},
                                                    {"e5m2", 1}}};
  const auto index = static_cast<std::size_t>(dtype);
  if (index >= table.size()) fail(ErrorCode::argument, "{} is not a dtype", index);
  return table[index];
}

std::int64_t checked_product(std::int64_t count, std::int64_t size) {
  std::int64_t product = 0;
  if (__builtin_mul_overflow(count, size, &product)) {
    fail(ErrorCode::limit, "a tensor's number of elements does not fit 64 bits");
  }
  return product;
}

}  // namespace

std::size_t size_of(DType dtype) { return info_of(dtype).bytes; }
const char* name_of(DType dtype) { return info_of(dtype).name; }

Tensor Tensor::view(const void* data, DType dtype, Device device, std::span<const std::int64_t> shape,
                    std::span<const std::int64_t> strides) {
  if (shape.size() > max_rank) fail(ErrorCode::limit, "a tensor has at most {} axes, not {}", max_rank, shape.size());
  if (!strides.empty() && strides.size() != shape.size()) {
    fail(ErrorCode::argument, "a tensor with {} axes was given {} strides", shape.size(), strides.size());
  }
  Tensor tensor{const_cast<void*>(data), dtype, device, static_cast<int>(shape.size())};
  std::int64_t dense_stride = 1;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] < 0) fail(ErrorCode::argument, "axis {} of a tensor has the negative size {}", axis, shape[axis]);
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = strides.empty() ? dense_stride : strides[axis];
    dense_stride = checked_product(dense_stride, std::max<std::int64_t>(shape[axis], 1));
  }
  return tensor;
}

Tensor Tensor::view(const void* data, DType dtype, Device device, std::initializer_list<std::int64_t> shape,
                    std::initializer_list<std::int64_t> strides) {
  return view(data, dtype, device, std::span(shape.begin(), shape.size()), std::span(strides.begin(), strides.size()));
}

Tensor Tensor::transposed(int first, int second) const {
  if (std::min(first, second) < 0 || std::max(first, second) >= rank) {
    fail(ErrorCode::argument, "cannot swap axes {} and {} of a tensor with {} axes", first, second, rank);
  }
  Tensor swapped = *this;
  std::swap(swapped.shape[first], swapped.shape[second]);
  std::swap(swapped.strides[first], swapped.strides[second]);
  return swapped;
}

std::int64_t Tensor::elements() const {
  std::int64_t count = 1;
  for (int axis = 0; axis < rank; ++axis) count = checked_product(count, shape[axis]);
  return count;
}

}  // namespace maskl
