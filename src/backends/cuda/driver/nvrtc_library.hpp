// Finds the NVRTC that suits this machine best, and loads it at first use. It needs no GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "backends/cuda/driver/version.hpp"

namespace maskl::cuda {

/// Before this release, ptxas runs the wgmma products of Hopper's kernels one at a time.
inline constexpr Version oldest_quick_nvrtc{12, 8};
/// No later release serialises fewer, so the search ends at one this new that the driver can use.
inline constexpr Version good_nvrtc{12, 9};

struct Nvrtc {
  using Program = struct OpaqueProgram*;
  static constexpr int success = 0;

  struct Output {
    int (*size)(Program, std::size_t*);
    int (*copy)(Program, char*);
  };

  int (*create)(Program*, const char*, const char*, int, const char* const*, const char* const*);
  int (*compile)(Program, int, const char* const*);
  int (*destroy)(Program*);
  const char* (*error_text)(int);
  Output log, ptx, cubin;
  Version version;
  std::vector<int> capabilities;  ///< In rising order.
  std::filesystem::path path;
  /// Patches of a release report one version, but their files differ.
  std::uintmax_t file_bytes;
};

/// Throws `unavailable`, saying what to install, when there is none.
const Nvrtc& nvrtc();

/// How to get a recent NVRTC that this machine's driver can use, as the end of a sentence.
std::string nvrtc_advice();

}  // namespace maskl::cuda
