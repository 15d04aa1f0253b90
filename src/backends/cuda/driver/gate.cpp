#include "backends/cuda/driver/gate.hpp"

#include <utility>

#include "backends/cuda/driver/carver.hpp"

namespace maskl::cuda {
namespace {

thread_local abi::Gate gate_of_thread;
thread_local const Kernel* clearing_kernel = nullptr;
thread_local bool may_overlap = false;

}  // namespace

GateScope::GateScope(abi::Gate gate, const Kernel& clear, bool follows_other) {
  may_overlap = follows_other;
  gate_of_thread = gate;
  clearing_kernel = &clear;
}

GateScope::~GateScope() {
  may_overlap = false;
  gate_of_thread = {};
  clearing_kernel = nullptr;
}

const abi::Gate& current_gate() { return gate_of_thread; }

bool take_overlap() { return std::exchange(may_overlap, false); }

void clear_words(const void* address, std::int64_t words, CUstream stream) {
  if (words == 0) return;
  if (clearing_kernel == nullptr) {
    check(driver().MemsetD32Async(address_of(address), 0, words, stream), "clear memory");
  } else {
    clearing_kernel->launch({ceil_div(words, clearing_threads), clearing_threads}, stream, {&address, &words});
  }
}

}  // namespace maskl::cuda
