// An allocator for tests.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>

#include "attention/harness/arena.hpp"

namespace maskl::test {

/// Hands out the arena's memory, and keeps count.
class Ledger final : public Allocator {
 public:
  explicit Ledger(Arena& arena) : arena_(arena) {}

  void* allocate(std::size_t bytes, Device /*device*/, Stream /*stream*/) override {
    largest_asked = std::max(largest_asked, bytes);
    if (is_full || bytes > largest_given) return nullptr;
    std::size_t room = bytes + 256;
    void* data = arena_.send(arena_.filled(DType::u8, {static_cast<std::int64_t>(room)}, 0xff)).data;
    std::align(256, bytes, data, room);
    held[data] = bytes;
    return data;
  }

  void release(void* data, std::size_t bytes, Device /*device*/, Stream /*stream*/) noexcept override {
    if (held[data] == bytes) held.erase(data);
  }

  std::map<void*, std::size_t> held;
  bool is_full = false;
  std::size_t largest_asked = 0, largest_given = SIZE_MAX;

 private:
  Arena& arena_;
};

}  // namespace maskl::test
