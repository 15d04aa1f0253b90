// Device memory. Its addresses mean nothing to the host and are never used twice, so a stray or late access is caught.
#pragma once

#include <memory>
#include <vector>

#include "emulator/machine/base.hpp"

namespace maskl::emulator {

/// Where the other state spaces appear among generic addresses. Each window is 4 GiB.
constexpr u64 shared_window = u64{1} << 32;
constexpr u64 local_window = u64{2} << 32;
constexpr u64 parameter_window = u64{3} << 32;

/// Poisoned.
std::unique_ptr<std::byte[]> fresh_bytes(u64 count);

class GlobalMemory {
 public:
  struct Allocation {
    std::unique_ptr<std::byte[]> data;  ///< Null while it is not mapped.
    u64 bytes = 0;
    std::vector<u32> writers{};  ///< For each word, the last launch that wrote to it. Empty if none did.
  };

  /// An address with nothing behind it until `map`.
  u64 reserve(u64 bytes);
  void map(u64 address);
  void unmap(u64 address);
  u64 allocate(u64 bytes);
  u64 bytes_in_use() const { return bytes_in_use_; }

  /// The allocation that holds all these bytes.
  Allocation& holder_of(u64 address, u64 bytes) {
    const u64 index = (address - first_address) / spacing;
    if (index >= allocations_.size()) refuse(address, bytes);
    Allocation& found = allocations_[index];
    if (!found.data || offset_of(address) + bytes > found.bytes) refuse(address, bytes);
    return found;
  }
  std::byte* at(u64 address, u64 bytes) { return holder_of(address, bytes).data.get() + offset_of(address); }
  static u64 offset_of(u64 address) { return (address - first_address) % spacing; }
  static bool is_device_address(u64 address) { return address >= first_address; }

 private:
  /// Past the host's addresses, and aligned no better than CUDA promises.
  static constexpr u64 first_address = (u64{1} << 48) + 256;
  static constexpr u64 spacing = u64{1} << 36;

  [[noreturn]] void refuse(u64 address, u64 bytes) const;

  std::vector<Allocation> allocations_;
  u64 bytes_in_use_ = 0;
};

GlobalMemory& global_memory();

}  // namespace maskl::emulator
