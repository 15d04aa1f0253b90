// How a warp's addresses become the host's, with every check on the way.
#include "emulator/machine/block.hpp"
#include "emulator/machine/memory.hpp"

namespace maskl::emulator {
namespace {

void check_alignment(u64 address, u32 alignment) {
  if ((address & (alignment - 1)) != 0) fault("address {:#x} is not a multiple of {}", address, alignment);
}

}  // namespace

std::byte* Warp::locate(Space space, u64 address, u32 bytes, u32 lane, Access access) {
  const auto offset = static_cast<u32>(address);
  if (space == Space::shared) return locate_shared(offset, bytes, access);
  switch (space == Space::generic ? address - offset : 0) {
    case shared_window: return locate_shared(offset, bytes, access);
    case local_window: check_alignment(address, bytes); return locate_local(address, bytes, lane);
    case parameter_window:
      check_alignment(address, bytes);
      if (access != Access::read) fault("a kernel's parameters are read-only");
      if (u64{offset} + bytes > kernel.parameter_bytes) fault("offset {} is past the kernel's parameters", offset);
      return &block.launch.parameters[offset];
    default: return locate_global(address, bytes, bytes, access);
  }
}

std::byte* Warp::locate_shared(u32 address, u32 bytes, Access access) {
  std::byte* data = block.shared_at(address, bytes, bytes);
  if (access == Access::read) block.races.read(address, bytes, known, now(), Proxy::generic);
  if (access == Access::write) block.races.write(address, bytes, known, now(), Proxy::generic);
  return data;
}

std::byte* Warp::locate_local(u64 address, u32 bytes, u32 lane) {
  const u64 offset = address - local_window;
  if (offset + bytes > kernel.local_bytes) fault("offset {} is past the thread's local memory", offset);
  return &local_[lane * kernel.local_bytes + offset];
}

std::byte* Warp::locate_global(u64 address, u32 bytes, u32 alignment, Access access) {
  check_alignment(address, alignment);
  GlobalMemory::Allocation& holder = global_memory().holder_of(address, bytes);
  const Launch& launch = block.launch;
  const u64 offset = GlobalMemory::offset_of(address);
  const u64 first_word = offset / sizeof(u32);
  const u64 end_word = (offset + bytes + sizeof(u32) - 1) / sizeof(u32);
  const bool has_waited = known[Agent::previous_kernel] != 0;
  if (access == Access::write || access == Access::atomic) {
    if (!has_waited) fault("a write comes before griddepcontrol.wait");
    holder.writers.resize(holder.bytes / sizeof(u32) + 1);
    for (u64 word = first_word; word < end_word; ++word) holder.writers[word] = launch.number;
  } else if (!holder.writers.empty() && (!has_waited || access == Access::noncoherent)) {
    for (u64 word = first_word; word < end_word; ++word) {
      if (holder.writers[word] < launch.first_running) continue;
      // ptxas is free to move a non-coherent load above the wait.
      fault("{} reads what a kernel that may still be running wrote",
            has_waited ? "a non-coherent load" : "a load before griddepcontrol.wait");
    }
  }
  return holder.data.get() + offset;
}

}  // namespace maskl::emulator
