// The cache's folder. An entry is the file KEY.maskl: the line "maskl-cache VERSION KEY CHECKSUM", then the contents.
// Nothing here fails: what cannot be read is a miss, and what cannot be written is dropped.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "maskl/experimental.hpp"

namespace maskl::cache {

class Disk {
 public:
  static constexpr std::int64_t default_cap_mib = 1024;

  /// An empty folder name holds nothing.
  Disk(std::string folder, std::int64_t cap_bytes) : folder_(std::move(folder)), cap_bytes_(cap_bytes) {}
  /// MASKL_CACHE_DIR, else $XDG_CACHE_HOME/maskl, else ~/.cache/maskl; capped at MASKL_CACHE_MAX_MIB.
  static Disk from_environment();

  /// Ignores an entry that anyone but this user or root could have written.
  std::optional<std::string> read(const std::string& key) const;
  /// The entry appears whole or not at all. Now and then, the least recently used entries go.
  void write(const std::string& key, std::string_view contents) const;

  experimental::CacheInfo info() const;
  /// Removes the cache's own files, and nothing else in the folder.
  void clear() const;

 private:
  std::string path_of(const std::string& key) const;
  void evict(std::int64_t kept_bytes) const;
  std::string obstacle_to_writing() const;

  std::string folder_;
  std::int64_t cap_bytes_;
};

}  // namespace maskl::cache
