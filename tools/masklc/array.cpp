#include "array.hpp"

#include <bit>
#include <cmath>
#include <cstdlib>
#include <numbers>

#include "console.hpp"
#include "failure.hpp"
#include "parallel.hpp"

namespace masklc {
namespace {

using maskl::DType;

constexpr std::int64_t elements_per_task = 1 << 16;

/// `bits` without its low `count` bits, rounded to nearest with ties to even.
std::uint32_t round_off(std::uint32_t bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1U)) >> count;
}

std::uint16_t to_bf16(float value) {
  return std::isnan(value) ? 0x7fc0 : round_off(std::bit_cast<std::uint32_t>(value), 16);
}

std::uint16_t to_f16(float value) {
  const std::uint32_t sign = std::signbit(value) ? 0x8000 : 0;
  const float size = std::fabs(value);
  if (std::isnan(value)) return 0x7e00;
  if (size >= 65520) return sign | 0x7c00;
  if (size < 0x1p-14F) return sign | static_cast<std::uint32_t>(std::nearbyint(size * 0x1p24F));
  return sign | round_off(std::bit_cast<std::uint32_t>(size * 0x1p-112F), 13);  // the factor moves the exponent's bias
}

float from_f16(std::uint32_t bits) {
  const std::uint32_t widened = (bits & 0x8000U) << 16 | (bits & 0x7fffU) << 13;
  const bool is_finite = (bits & 0x7c00U) != 0x7c00U;
  return is_finite ? std::bit_cast<float>(widened) * 0x1p112F : std::bit_cast<float>(widened | 0x7f800000U);
}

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
    for (std::int64_t index = begin; index < end; index += 2) {  // Box-Muller gives two at a time
      const std::uint64_t bits = random_bits(seed, index);
      const float radius = std::sqrt(-2 * std::log(static_cast<float>((bits >> 40) + 1) * 0x1p-24F));
      const float angle = static_cast<float>(bits & 0xffffffU) * 0x1p-23F * std::numbers::pi_v<float>;
      const float first = radius * std::cos(angle), second = radius * std::sin(angle);
      array.set(index, first);
      if (index + 1 < end) array.set(index + 1, second);
    }
  });
  return array;
}

double Array::get(std::int64_t index) const {
  switch (dtype_) {
    case DType::f16: return from_f16(data<std::uint16_t>()[index]);
    case DType::bf16: return std::bit_cast<float>(std::uint32_t{data<std::uint16_t>()[index]} << 16);
    case DType::f32: return data<float>()[index];
    case DType::f64: return data<double>()[index];
    default: fail("expected floats, not {}", maskl::name_of(dtype_));
  }
}

void Array::set(std::int64_t index, double value) {
  switch (dtype_) {
    case DType::f16: data<std::uint16_t>()[index] = to_f16(static_cast<float>(value)); break;
    case DType::bf16: data<std::uint16_t>()[index] = to_bf16(static_cast<float>(value)); break;
    case DType::f32: data<float>()[index] = static_cast<float>(value); break;
    default: fail("cannot store floats as {}", maskl::name_of(dtype_));
  }
}

Array Array::converted(DType dtype) const {
  if (dtype == dtype_) return *this;
  Array result(dtype, shape_);
  in_parallel(elements(), elements_per_task, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t index = begin; index < end; ++index) result.set(index, get(index));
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
