// The one place where the API chooses a back end.
#pragma once

#include "backends/cpu/backend.hpp"
#include "backends/cuda/backend.hpp"

namespace maskl::api {

inline const runtime::Backend& backend_of(Device device) {
  return device.kind == Device::Kind::cuda ? cuda::backend() : cpu::backend();
}

}  // namespace maskl::api
