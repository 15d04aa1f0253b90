#include "emulator/machine/memory.hpp"

#include <cstring>

namespace maskl::emulator {

std::unique_ptr<std::byte[]> fresh_bytes(u64 count) {
  const u64 words = count / sizeof(poison) + 1;
  auto data = std::make_unique_for_overwrite<std::byte[]>(words * sizeof(poison));
  for (u64 i = 0; i < words; ++i) std::memcpy(&data[i * sizeof(poison)], &poison, sizeof(poison));
  return data;
}

u64 GlobalMemory::reserve(u64 bytes) {
  allocations_.push_back({nullptr, bytes});
  return first_address + (allocations_.size() - 1) * spacing;
}

void GlobalMemory::map(u64 address) {
  Allocation& allocation = allocations_.at((address - first_address) / spacing);
  if (allocation.data) fault("{:#x} is allocated again before it is freed", address);
  allocation.data = fresh_bytes(allocation.bytes);
  bytes_in_use_ += allocation.bytes;
}

void GlobalMemory::unmap(u64 address) {
  Allocation& allocation = holder_of(address, 0);
  if (offset_of(address) != 0) fault("{:#x} is not the start of an allocation", address);
  allocation = {nullptr, allocation.bytes};
  bytes_in_use_ -= allocation.bytes;
}

u64 GlobalMemory::allocate(u64 bytes) {
  const u64 address = reserve(bytes);
  map(address);
  return address;
}

void GlobalMemory::refuse(u64 address, u64 bytes) const {
  const u64 nearest = (address - first_address + spacing / 2) / spacing;
  if (nearest >= allocations_.size()) fault("{:#x} is not an address in device memory", address);
  const Allocation& allocation = allocations_[nearest];
  fault("access to {} bytes at offset {} of {} allocation of {} bytes", bytes,
        static_cast<i64>(address - first_address - nearest * spacing), allocation.data ? "an" : "a freed",
        allocation.bytes);
}

GlobalMemory& global_memory() {
  static auto& memory = *new GlobalMemory;
  return memory;
}

}  // namespace maskl::emulator
