// The results of a slow function, for the keys that it was last asked about.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <vector>

#include "core/fork.hpp"

namespace maskl::runtime {

/// Safe for many threads. A key that was met before takes no memory.
template <class Result>
class RecentValues {
 public:
  template <class Compute>
  Result get(const std::vector<std::int64_t>& key, Compute compute) const {
    constexpr std::size_t most_entries = 64;
    const std::lock_guard lock(mutex_);
    auto found = std::ranges::find(entries_, key, &Entry::key);
    if (found == entries_.end()) {
      Entry entry{key, compute()};
      if (entries_.size() == most_entries) entries_.pop_back();
      found = entries_.insert(entries_.end(), std::move(entry));
    }
    std::rotate(entries_.begin(), found, found + 1);
    return entries_.front().result;
  }

 private:
  struct Entry {
    std::vector<std::int64_t> key;
    Result result;
  };
  mutable Mutex mutex_;
  mutable std::vector<Entry> entries_;  ///< The latest first.
};

}  // namespace maskl::runtime
