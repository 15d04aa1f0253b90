// Host memory that kernels can reach. Here it is device memory whose bytes the host is shown.
#include "emulator/driver/streams.hpp"
#include "emulator/machine/memory.hpp"

namespace maskl::emulator {
namespace {

std::map<const void*, u64>& mapped() {
  static auto& addresses = *new std::map<const void*, u64>;
  return addresses;
}

}  // namespace

void offer_host_memory(Functions& functions) {
  MASKL_OFFER(MemHostAlloc, [](void** on_host, std::size_t bytes, unsigned /*flags*/) {
    require_context();
    forbid_during_capture();
    const u64 address = global_memory().allocate(bytes);
    *on_host = global_memory().at(address, bytes);
    mapped()[*on_host] = address;
  });
  MASKL_OFFER(MemHostGetDevicePointer, [](CUdeviceptr* address, void* on_host, unsigned /*flags*/) {
    require(mapped().contains(on_host), "that is not the start of mapped host memory");
    *address = mapped().at(on_host);
  });
}

}  // namespace maskl::emulator
