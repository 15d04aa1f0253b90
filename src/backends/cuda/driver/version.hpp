#pragma once

#include <compare>
#include <string>

namespace maskl::cuda {

/// A release of CUDA, as NVRTC and the driver report theirs.
struct Version {
  int major = 0;
  int minor = 0;

  auto operator<=>(const Version&) const = default;  // NOLINT(modernize-use-nullptr): its own comparison with 0
  std::string text() const { return std::to_string(major) + "." + std::to_string(minor); }
};

}  // namespace maskl::cuda
