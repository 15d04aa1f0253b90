#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "core/fail.hpp"

namespace maskl::cuda {

/// Cuts arrays out of one block of device memory. Given no block, it only measures.
class Carver {
 public:
  explicit Carver(const void* block = nullptr) : base_(reinterpret_cast<std::uintptr_t>(block)) {}

  /// An array whose length is the product of `extents`.
  template <class T>
  T* take(std::initializer_list<std::int64_t> extents) {
    constexpr std::size_t alignment = 256;
    constexpr std::size_t most = std::size_t{1} << 46;
    std::size_t bytes = sizeof(T);
    for (const std::int64_t extent : extents) {
      if (__builtin_mul_overflow(bytes, extent, &bytes) || bytes > most) {
        fail(ErrorCode::limit, "these shapes need more than {} TiB of plan or workspace", most >> 40);
      }
    }
    T* array = reinterpret_cast<T*>(base_ + bytes_);
    bytes_ += (bytes + alignment - 1) / alignment * alignment;
    return array;
  }

  std::size_t bytes() const { return bytes_; }

 private:
  std::uintptr_t base_;
  std::size_t bytes_ = 0;
};

constexpr std::int64_t ceil_div(std::int64_t count, std::int64_t size) { return (count + size - 1) / size; }

}  // namespace maskl::cuda
