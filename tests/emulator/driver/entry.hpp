// How the driver's functions are offered: by name, under one lock, with failures turned into statuses.
#pragma once

#include <cuda.h>

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "emulator/machine/base.hpp"

namespace maskl::emulator {

/// A call that the real driver would answer with this status. Any other Fault is a failed launch.
struct Refusal {
  CUresult status;
  std::string reason;
};

inline void require(bool holds, const char* reason, CUresult status = CUDA_ERROR_INVALID_VALUE) {
  if (!holds) throw Refusal{status, reason};
}

void require_context();

CUresult status_of(const std::function<void()>& call);

class Functions {
 public:
  /// The real function gives the signature alone, and `Body` captures nothing.
  template <class... Arguments, class Body>
  void add(std::string_view name, CUresult (* /*real*/)(Arguments...), Body /*body*/) {
    CUresult (*entry)(Arguments...) = [](Arguments... arguments) { return status_of([&] { Body{}(arguments...); }); };
    by_name[name] = reinterpret_cast<void*>(entry);
  }

  std::map<std::string_view, void*> by_name;
};

#define MASKL_OFFER(name, ...) functions.add("cu" #name, decltype(&cu##name){}, __VA_ARGS__)

void offer_devices(Functions& functions);
void offer_host_memory(Functions& functions);
void offer_kernels(Functions& functions);
void offer_memory(Functions& functions);
void offer_streams(Functions& functions);
void offer_tensor_maps(Functions& functions);

}  // namespace maskl::emulator
