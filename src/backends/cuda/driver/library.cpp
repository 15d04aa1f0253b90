#include "backends/cuda/driver/library.hpp"

#include <algorithm>
#include <mutex>
#include <string>
#include <utility>

#include "backends/cuda/driver/images.hpp"
#include "core/fail.hpp"
#include "runtime/cache/hash.hpp"

namespace maskl::cuda {
namespace {

/// A library that has run on more streams than this is one of the program's standing ones.
constexpr std::size_t most_tracked_streams = 256;

/// New handles come from here alone, so under the lock a library with one handle has no user, and cannot gain one.
struct Loaded {
  Mutex mutex;
  std::map<std::pair<const Gpu*, std::string>, std::shared_ptr<Library>> by_digest;
};

/// Never destroyed, since calling CUDA from a static destructor is undefined.
Loaded& loaded() {
  static auto& instance = *new Loaded;
  return instance;
}

}  // namespace

std::shared_ptr<Library> Library::load(const std::shared_ptr<const Image>& image, const Gpu& gpu) {
  const std::pair key(&gpu, cache::digest_of(image->bytes));
  const std::scoped_lock lock(loaded().mutex);
  const RelaxedCapture relaxed;
  auto found = loaded().by_digest.find(key);
  if (found == loaded().by_digest.end()) {
    found = loaded().by_digest.emplace(key, std::make_shared<Library>(image, gpu)).first;
  }
  found->second->remove_fences();
  return found->second;
}

std::size_t Library::count() {
  const std::scoped_lock lock(loaded().mutex);
  return loaded().by_digest.size();
}

Library::Library(std::shared_ptr<const Image> image, const Gpu& gpu) : image_(std::move(image)), gpu_(&gpu) {
  const CUresult result =
      driver().LibraryLoadData(&handle_, image_->bytes.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
  if (result == CUDA_SUCCESS) return;
  if (const std::string obstacle = obstacle_to_loading(*image_); !obstacle.empty()) {
    fail(ErrorCode::unavailable, "{}", obstacle);
  }
  throw_driver_error(result, "load a kernel");
}

void Library::note_launch(CUstream stream) {
  if (is_pinned_) return;
  if (is_capturing(stream)) {
    is_pinned_ = true;
    return;
  }
  const StreamId id = id_of(stream);
  if (id == latest_stream_) return;
  {
    const std::scoped_lock lock(mutex_);
    const bool is_new = fences_.try_emplace(id, nullptr).second;
    latest_stream_ = id;
    if (fences_.size() > most_tracked_streams) is_pinned_ = true;
    if (!is_new) return;
  }
  unload_unused(*gpu_, stream, id);
}

void Library::unload_unused(const Gpu& gpu, CUstream stream, StreamId id) {
  // A launch does not wait for another thread's load.
  const std::unique_lock lock(loaded().mutex, std::try_to_lock);
  if (!lock) return;
  const RelaxedCapture relaxed;
  std::erase_if(loaded().by_digest, [&](const auto& entry) {
    const auto& [key, library] = entry;
    if (key.first != &gpu || library.use_count() > 1 || library->is_pinned_) return false;
    if (!library->is_idle_after_fencing(stream, id)) return false;
    library->remove_fences();
    driver().LibraryUnload(library->handle_);
    return true;
  });
}

bool Library::is_idle_after_fencing(CUstream stream, StreamId id) {
  const std::scoped_lock lock(mutex_);
  if (const auto own = fences_.find(id); own != fences_.end() && own->second == nullptr) {
    CUevent event = nullptr;
    if (driver().EventCreate(&event, CU_EVENT_DISABLE_TIMING) != CUDA_SUCCESS) return false;
    if (driver().EventRecord(event, stream) != CUDA_SUCCESS) {
      driver().EventDestroy(event);
      return false;
    }
    own->second = event;
  }
  return std::ranges::all_of(fences_, [](const auto& fence) {
    return fence.second != nullptr && driver().EventQuery(fence.second) == CUDA_SUCCESS;
  });
}

void Library::remove_fences() {
  const std::scoped_lock lock(mutex_);
  for (auto& [id, event] : fences_) {
    if (event != nullptr) driver().EventDestroy(std::exchange(event, nullptr));
  }
}

}  // namespace maskl::cuda
