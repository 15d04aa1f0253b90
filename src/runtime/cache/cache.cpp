#include "runtime/cache/cache.hpp"

#include <fmt/core.h>

#include <mutex>
#include <unordered_map>

#include "core/counters.hpp"
#include "core/fork.hpp"
#include "runtime/cache/disk.hpp"
#include "runtime/cache/hash.hpp"

namespace maskl::cache {
namespace {

/// Past this many bytes, memory forgets every entry that no thread is asking for. The disk still has them.
constexpr std::size_t memory_cap = std::size_t{256} << 20;

struct Slot {
  Mutex building;
  std::shared_ptr<const std::string> entry;
};

class Memory {
 public:
  std::shared_ptr<Slot> slot_for(const std::string& digest) {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<Slot>& slot = slots_[digest];
    if (!slot) slot = std::make_shared<Slot>();
    return slot;
  }

  void grew_by(std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    bytes_ += bytes;
    if (bytes_ <= memory_cap) return;
    std::erase_if(slots_, [](const auto& named) { return named.second.use_count() == 1; });
    bytes_ = bytes;
  }

 private:
  Mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<Slot>> slots_;
  std::size_t bytes_ = 0;
};

/// Never destroyed, because other threads may still be compiling when the process exits.
Memory& memory() {
  static auto* const instance = new Memory;
  return *instance;
}

std::string read_or_build(const std::string& digest, const std::function<std::string()>& build) {
  const Disk disk = Disk::from_environment();
  if (std::optional<std::string> stored = disk.read(digest)) {
    ++counted::disk_hits;
    return std::move(*stored);
  }
  std::string built = build();
  disk.write(digest, built);
  return built;
}

}  // namespace

Key& Key::add(std::string_view label, std::string_view value) {
  fields_.append(fmt::format("{}:{} {}:", label.size(), label, value.size())).append(value);
  return *this;
}

std::string Key::digest() const { return digest_of(fields_); }

std::shared_ptr<const std::string> get_or_build(const Key& key, const std::function<std::string()>& build) {
  const std::string digest = key.digest();
  const std::shared_ptr<Slot> slot = memory().slot_for(digest);
  const std::lock_guard lock(slot->building);
  if (!slot->entry) {
    slot->entry = std::make_shared<const std::string>(read_or_build(digest, build));
    memory().grew_by(slot->entry->size());
  }
  return slot->entry;
}

}  // namespace maskl::cache

maskl::experimental::CacheInfo maskl::experimental::cache_info() { return cache::Disk::from_environment().info(); }

maskl::experimental::CacheInfo maskl::experimental::clear_cache() {
  const cache::Disk disk = cache::Disk::from_environment();
  CacheInfo held = disk.info();
  disk.clear();
  return held;
}
