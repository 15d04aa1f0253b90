// Row-major arrays in host memory, and their copies on the device that a command runs on.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "maskl/experimental.hpp"

namespace masklc {

using Shape = std::vector<std::int64_t>;

std::string to_text(const Shape& shape);
bool is_float(maskl::DType dtype);
/// Fails if the size does not fit 63 bits.
std::size_t bytes_of(maskl::DType dtype, const Shape& shape);

/// Copies share their elements.
class Array {
 public:
  /// The elements start as zeros.
  Array(maskl::DType dtype, Shape shape);

  /// N(0, 1) values, which depend only on the seed and each element's index.
  static Array normal(maskl::DType dtype, Shape shape, std::uint64_t seed);

  maskl::DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  std::size_t bytes() const { return bytes_; }
  std::int64_t elements() const { return static_cast<std::int64_t>(bytes_ / maskl::size_of(dtype_)); }
  maskl::Tensor view() const { return maskl::Tensor::view(data(), dtype_, maskl::Device::cpu(), shape_); }

  template <class T = std::byte>
  T* data() const {
    return static_cast<T*>(data_.get());
  }

  /// For arrays of i32 and i64.
  std::int64_t integer(std::int64_t index) const {
    return dtype_ == maskl::DType::i32 ? data<std::int32_t>()[index] : data<std::int64_t>()[index];
  }
  /// For arrays of floats. Narrowing rounds to nearest, ties to even.
  double get(std::int64_t index) const;
  Array converted(maskl::DType dtype) const;

 private:
  void* address_of(std::int64_t index) const { return data() + index * maskl::size_of(dtype_); }

  maskl::DType dtype_;
  Shape shape_;
  std::size_t bytes_;
  std::shared_ptr<void> data_;
};

/// An array where a device can reach it: uploaded for a GPU, and the array itself for the CPU.
class Resident {
 public:
  Resident(Array array, maskl::Device device);

  const maskl::Tensor& view() const { return view_; }
  /// The array, with what the device has written to it.
  const Array& fetch() const;

 private:
  Array array_;
  std::optional<maskl::experimental::DeviceBuffer> buffer_;
  maskl::Tensor view_;
};

/// A well-mixed function of both arguments: SplitMix64's output for that place in that seed's sequence.
std::uint64_t random_bits(std::uint64_t seed, std::uint64_t counter);

}  // namespace masklc
