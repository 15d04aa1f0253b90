// An image that the driver has loaded. Equal images are loaded once for each GPU.
//
// Dropping the last handle makes no call to the driver, because that may happen anywhere, a capture included. Unused
// libraries are unloaded when another is first launched on a stream that is not being captured, once events have shown
// that their own launches have ended. One that a graph has captured stays for ever.
#pragma once

#include <atomic>
#include <cstddef>
#include <map>
#include <memory>

#include "backends/cuda/driver/driver.hpp"
#include "backends/cuda/driver/nvrtc.hpp"
#include "core/fork.hpp"

namespace maskl::cuda {

class Library {
 public:
  static std::shared_ptr<Library> load(const std::shared_ptr<const Image>& image, const Gpu& gpu);
  /// How many are loaded now.
  static std::size_t count();

  Library(std::shared_ptr<const Image> image, const Gpu& gpu);
  CUlibrary handle() const { return handle_; }
  const Gpu& gpu() const { return *gpu_; }

  /// Call before each launch, with a context of the GPU current.
  void note_launch(CUstream stream);

 private:
  static void unload_unused(const Gpu& gpu, CUstream stream, StreamId id);
  /// Each stream that ran it gets a fence when that stream is next seen.
  bool is_idle_after_fencing(CUstream stream, StreamId id);
  void remove_fences();

  std::shared_ptr<const Image> image_;
  const Gpu* gpu_;
  CUlibrary handle_ = nullptr;
  std::atomic<bool> is_pinned_{false};
  std::atomic<StreamId> latest_stream_{~StreamId{0}};
  Mutex mutex_;
  /// For each stream that has run it, an event that follows its last launch there, or null.
  std::map<StreamId, CUevent> fences_;
};

}  // namespace maskl::cuda
