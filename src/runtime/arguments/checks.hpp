// What can be checked of one tensor, and the words that errors use. Nothing here allocates unless it fails.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#include "maskl/maskl.hpp"

namespace maskl::runtime {

/// Such as "[2, 8, 128]".
std::string text_of(std::span<const std::int64_t> numbers);
/// Such as "cuda:0".
std::string text_of(Device device);
/// Such as "bf16 [2, 8, 128]".
std::string text_of(const Tensor& tensor);

inline std::span<const std::int64_t> shape_of(const Tensor& tensor) {
  return {tensor.shape.data(), static_cast<std::size_t>(tensor.rank)};
}
inline std::span<const std::int64_t> strides_of(const Tensor& tensor) {
  return {tensor.strides.data(), static_cast<std::size_t>(tensor.rank)};
}

/// The bytes that a tensor's elements lie in, counted from its data pointer. The end is exclusive.
struct Footprint {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  std::int64_t bytes() const { return end - begin; }
};

void check_device(Device device);

/// Checks the rank, the sizes and the strides, which need no data.
Footprint check_shape(std::string_view name, const Tensor& tensor);
/// Also checks that the data is there, aligned, and on the call's device.
Footprint check_readable(std::string_view name, const Tensor& tensor, Device device);

void check_dtype(std::string_view name, const Tensor& tensor, std::initializer_list<DType> allowed);
/// `axes` says what the sizes mean, such as "[batch, heads]".
void check_sizes(std::string_view name, const Tensor& tensor, std::span<const std::int64_t> expected,
                 std::string_view axes);

/// A tensor that passed check_readable.
struct Checked {
  std::string_view name;
  const Tensor& tensor;
  Footprint footprint;
};

/// No two elements of an output may share memory.
void check_writable(const Checked& output);
/// Fails when an output shares a byte with another tensor. Interleaved views pass.
void check_apart(const Checked& output, const Checked& other);

}  // namespace maskl::runtime
