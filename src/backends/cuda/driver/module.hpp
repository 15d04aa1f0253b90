// Compiled kernels, loaded and ready to launch.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <utility>

#include "backends/cuda/driver/driver.hpp"

namespace maskl::cuda {

class Library;

struct LaunchShape {
  std::int64_t blocks = 1;
  int threads = 1;
  int blocks_y = 1;
  /// From sm_90, the kernel may start before the one queued ahead of it ends, and calls wait_for_previous_kernel()
  /// itself.
  bool overlaps_previous = false;
  int more_shared_bytes = 0;  ///< Than the kernel's own, up to 48 KiB in all.
};

class Kernel {
 public:
  Kernel() = default;
  Kernel(std::shared_ptr<Library> library, CUkernel handle, int shared_bytes)
      : library_(std::move(library)), handle_(handle), shared_bytes_(shared_bytes) {}

  /// Takes the address of each argument. A context of the kernel's GPU must be current.
  void launch(const LaunchShape& shape, CUstream stream, std::initializer_list<const void*> arguments) const;

 private:
  std::shared_ptr<Library> library_;
  CUkernel handle_ = nullptr;
  int shared_bytes_ = 0;
};

/// It stays loaded for as long as it, or one of its kernels, lives.
class Module {
 public:
  /// Compiles, unless a bundle or the cache has it.
  Module(const std::string& source, const Gpu& gpu);

  /// Loads the kernel into the current context now, because loading at its first launch may synchronise.
  Kernel kernel(const char* name, int shared_bytes = 0) const;

 private:
  std::shared_ptr<Library> library_;
};

}  // namespace maskl::cuda
