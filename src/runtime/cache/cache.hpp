// A content-addressed store for compiled code, in memory and on disk.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace maskl::cache {

/// Names everything that shapes a binary.
class Key {
 public:
  Key& add(std::string_view label, std::string_view value);
  /// 32 hexadecimal digits.
  std::string digest() const;

 private:
  std::string fields_;
};

/// The entry for `key`, from memory, from disk, or else from `build`. Threads that ask for one key build it once;
/// other keys do not wait. A damaged entry is a miss, and an unwritable folder leaves the entry in memory alone.
std::shared_ptr<const std::string> get_or_build(const Key& key, const std::function<std::string()>& build);

}  // namespace maskl::cache
