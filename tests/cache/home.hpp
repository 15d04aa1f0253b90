// A cache of a test's own, and processes to use it.
#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

#include "runtime/cache/cache.hpp"
#include "runtime/cache/disk.hpp"
#include "support/catch.hpp"

namespace maskl::test {

namespace fs = std::filesystem;
using cache::Disk;
using cache::Key;

/// A new, empty home for the cache, which does not exist yet.
class Home {
 public:
  Home() {
    std::string pattern = fs::temp_directory_path() / "maskl-cache-test-XXXXXX";
    REQUIRE(::mkdtemp(pattern.data()) != nullptr);
    root_ = pattern;
    ::setenv("MASKL_CACHE_DIR", folder().c_str(), 1);
  }
  ~Home() { fs::remove_all(root_); }
  Home(const Home&) = delete;
  Home& operator=(const Home&) = delete;

  fs::path folder() const { return root_ / "deep" / "cache"; }
  fs::path entry(const Key& key) const { return folder() / (key.digest() + ".maskl"); }
  Disk disk(std::int64_t cap = 1 << 20) const { return {folder(), cap}; }
  std::ptrdiff_t files() const { return std::distance(fs::directory_iterator(folder()), {}); }

 private:
  fs::path root_;
};

inline std::string read_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

template <class Action>
pid_t start_child(Action action) {
  const pid_t child = ::fork();
  if (child == 0) ::_exit(action() ? 0 : 1);
  return child;
}

inline int status_of(pid_t child) {
  int status = 0;
  REQUIRE(::waitpid(child, &status, 0) == child);
  return status;
}

}  // namespace maskl::test
