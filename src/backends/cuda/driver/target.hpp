// What kernels are chosen for: a GPU that is present, or one that is only named.
#pragma once

#include <string>

#include "backends/cuda/driver/driver.hpp"

namespace maskl::cuda {

/// MASKL_KERNEL_FAMILY and MASKL_SHARED_KIB have been applied, so that one GPU can run the kernels of lesser ones.
struct Target {
  std::string arch;
  int instruction_set;  ///< A compute capability, as 10 * major + minor.
  bool has_hopper_family;
  int shared_bytes;  ///< The most for one block.
  /// No kernel's source depends on these. A GPU that is only named has an H100's.
  int l2_bytes;
  int multiprocessors;

  /// These throw `unsupported` for a GPU that no kernel serves.
  static Target of(const Gpu& gpu);
  static Target named(const std::string& arch);
  /// The named one, or if `arch` is empty that of the device.
  static Target of(const std::string& arch, Device device) { return arch.empty() ? of(gpu_of(device)) : named(arch); }
};

/// The older instruction set that MASKL_KERNEL_FAMILY holds all kernels to, or 0.
int forced_instruction_set();
/// Whether MASKL_SANITIZER asks for barriers that compute-sanitizer can follow.
bool suits_sanitizer();

}  // namespace maskl::cuda
