// Non-owning views of the caller's memory, and the values that parameters and offsets take.
#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <variant>

#include "maskl/export.h"

namespace maskl {

/// The 8-bit floats are for keys and values, and e4m3, which has no infinities, for their queries too.
enum class DType : std::uint8_t { boolean, u8, i8, i16, i32, i64, f16, bf16, f32, f64, e4m3, e5m2 };

constexpr bool is_float8(DType dtype) { return dtype == DType::e4m3 || dtype == DType::e5m2; }
/// The dtype of attention's output, for queries of this one.
constexpr DType output_dtype(DType of_q) { return of_q == DType::e4m3 ? DType::bf16 : of_q; }

MASKL_API std::size_t size_of(DType dtype);
MASKL_API const char* name_of(DType dtype);

struct Device {
  enum class Kind : std::uint8_t { cpu, cuda };
  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::cuda, index}; }
  bool operator==(const Device&) const = default;
};

/// Strides count elements, and may be zero or negative.
struct MASKL_API Tensor {
  static constexpr int max_rank = 6;

  void* data = nullptr;
  DType dtype = DType::f32;
  Device device{};
  int rank = 0;
  std::array<std::int64_t, max_rank> shape{};
  std::array<std::int64_t, max_rank> strides{};

  /// A view in row-major order, or with the given strides. Only outputs are ever written to.
  static Tensor view(const void* data, DType dtype, Device device, std::span<const std::int64_t> shape,
                     std::span<const std::int64_t> strides = {});
  static Tensor view(const void* data, DType dtype, Device device, std::initializer_list<std::int64_t> shape,
                     std::initializer_list<std::int64_t> strides = {});

  /// The same memory with two axes swapped: [B, L, H, D].transposed(1, 2) is what attention takes.
  Tensor transposed(int first, int second) const;
  std::int64_t elements() const;

  bool operator==(const Tensor&) const = default;
};

/// A host scalar or a tensor. A 0-d tensor is a scalar that kernels read, so a replayed CUDA graph sees it change.
struct Value {
  std::variant<std::int64_t, bool, double, Tensor> held{};

  Value() = default;
  Value(const Tensor& tensor) : held(tensor) {}
  template <std::same_as<bool> T>
  Value(T flag) : held(flag) {}
  template <std::integral T>
  Value(T number) requires(!std::same_as<T, bool>) : held(static_cast<std::int64_t>(number)) {}
  template <std::floating_point T>
  Value(T number) : held(static_cast<double>(number)) {}

  bool operator==(const Value&) const = default;
};

/// As q_offset: the last query lines up with the last key, which is what decoding wants.
struct AlignEnd {
  bool operator==(const AlignEnd&) const = default;
};
inline constexpr AlignEnd align_end{};

/// A number, align_end, or an i32 or i64 tensor with one value or one per sequence. One that is left
/// unset is 0, but q_offset must be set if the lengths differ and the text relates queries' positions to keys'.
struct Offset {
  std::variant<std::monostate, std::int64_t, AlignEnd, Tensor> held{};

  Offset() = default;
  Offset(std::int64_t position) : held(position) {}
  Offset(AlignEnd end) : held(end) {}
  Offset(const Tensor& positions) : held(positions) {}

  bool operator==(const Offset&) const = default;
};

}  // namespace maskl
