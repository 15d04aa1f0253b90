#include "array.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numbers>

#include "console.hpp"
#include "failure.hpp"
#include "parallel.hpp"

namespace masklc {
namespace {

using maskl::DType;
using maskl::experimental::convert;

constexpr std::int64_t elements_per_task = 1 << 16;

}  // namespace

std::string to_text(const Shape& shape) {
  std::string text;
  for (const std::int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

bool is_float(DType dtype) {
  return dtype == DType::f16 || dtype == DType::bf16 || dtype == DType::f32 || dtype == DType::f64;
}

std::size_t bytes_of(DType dtype, const Shape& shape) {
  auto bytes = static_cast<std::int64_t>(maskl::size_of(dtype));
  for (const std::int64_t size : shape) {
    if (__builtin_mul_overflow(bytes, size, &bytes)) fail("an array of shape {} is too large", to_text(shape));
  }
  return static_cast<std::size_t>(bytes);
}

std::uint64_t random_bits(std::uint64_t seed, std::uint64_t counter) {
  std::uint64_t bits = seed + (counter + 1) * 0x9e3779b97f4a7c15U;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebU;
  return bits ^ bits >> 31;
}

Array::Array(DType dtype, Shape shape) : dtype_(dtype), shape_(std::move(shape)), bytes_(bytes_of(dtype, shape_)) {
  // calloc leaves pages untouched until they are written. The spare bytes let rows start on a cache line.
  constexpr std::size_t alignment = 64;
  std::size_t room = bytes_ + alignment;
  const std::shared_ptr<void> block(std::calloc(room, 1), std::free);
  void* start = block.get();
  if (start == nullptr) {
    fail("not enough memory for an array of shape {} ({})", to_text(shape_),
         byte_size(static_cast<std::int64_t>(bytes_)));
  }
  data_ = std::shared_ptr<void>(block, std::align(alignment, bytes_, start, room));
}

Array Array::normal(DType dtype, Shape shape, std::uint64_t seed) {
  Array array(dtype, std::move(shape));
  in_parallel(array.elements(), elements_per_task, [&](std::int64_t begin, std::int64_t end) {
    std::vector<float> values(end - begin + 1);
    for (std::int64_t index = begin; index < end; index += 2) {  // Box-Muller gives two at a time
      const std::uint64_t bits = random_bits(seed, index);
      const float radius = std::sqrt(-2 * std::log(static_cast<float>((bits >> 40) + 1) * 0x1p-24F));
      const float angle = static_cast<float>(bits & 0xffffffU) * 0x1p-23F * std::numbers::pi_v<float>;
      values[index - begin] = radius * std::cos(angle);
      values[index - begin + 1] = radius * std::sin(angle);
    }
    convert(values.data(), DType::f32, array.address_of(begin), dtype, end - begin);
  });
  return array;
}

double Array::get(std::int64_t index) const {
  float value = 0;
  convert(address_of(index), dtype_, &value, DType::f32, 1);
  return value;
}

Array Array::converted(DType dtype) const {
  if (dtype == dtype_) return *this;
  Array result(dtype, shape_);
  in_parallel(elements(), elements_per_task, [&](std::int64_t begin, std::int64_t end) {
    convert(address_of(begin), dtype_, result.address_of(begin), dtype, end - begin);
  });
  return result;
}

Resident::Resident(Array array, maskl::Device device) : array_(std::move(array)), view_(array_.view()) {
  if (device == maskl::Device::cpu()) return;
  view_.device = device;
  view_.data = nullptr;
  if (array_.bytes() == 0) return;
  buffer_.emplace(device, array_.bytes()).upload(array_.data());
  view_.data = buffer_->data();
}

const Array& Resident::fetch() const {
  if (buffer_) buffer_->download(array_.data());
  return array_;
}

}  // namespace masklc
