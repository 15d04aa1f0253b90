#include "runtime/cache/disk.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <functional>
#include <system_error>
#include <vector>

#include "runtime/cache/hash.hpp"

namespace maskl::cache {
namespace {

constexpr int format_version = 1;
constexpr std::string_view entry_suffix = ".maskl";
constexpr std::string_view unfinished_suffix = ".maskl-unfinished-";
/// An unfinished file this old was left by a process that died.
constexpr std::time_t abandoned_after_seconds = 600;
constexpr std::int64_t evictions_per_cap = 64;
constexpr std::int64_t spare_intervals = 8;

class File {
 public:
  explicit File(int descriptor) : descriptor_(descriptor) {}
  ~File() {
    if (is_open()) ::close(descriptor_);
  }
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  bool is_open() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }

 private:
  int descriptor_;
};

/// Repeats a read or a write until it has moved every byte.
template <class Call, class Byte>
bool transfer(Call call, const File& file, Byte* data, std::size_t bytes) {
  while (bytes > 0) {
    const ssize_t moved = call(file.descriptor(), data, bytes);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) return false;
    data += moved;
    bytes -= static_cast<std::size_t>(moved);
  }
  return true;
}

std::string header_of(const std::string& key, std::string_view contents) {
  return fmt::format("maskl-cache {} {} {}\n", format_version, key, digest_of(contents));
}

/// Entries hold code that will run, so only the user's own count, and root's, as in an image.
bool is_trusted(const struct stat& status) {
  const bool has_trusted_owner = status.st_uid == ::geteuid() || status.st_uid == 0;
  return S_ISREG(status.st_mode) && has_trusted_owner && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

void make_private_folders(const std::string& folder) {
  std::filesystem::path path;
  for (const auto& part : std::filesystem::path(folder)) ::mkdir((path /= part).c_str(), S_IRWXU);
}

struct Stored {
  std::string path;
  std::int64_t bytes;
  std::pair<std::time_t, long> last_used;
  bool finished;
  bool trusted;
};

std::vector<Stored> files_in(const std::string& folder) {
  std::vector<Stored> files;
  std::error_code error;
  for (std::filesystem::directory_iterator next(folder, error), end; !error && next != end; next.increment(error)) {
    const std::string name = next->path().filename();
    if (name.find_first_not_of("0123456789abcdef") != digest_length) continue;
    const std::string_view suffix = std::string_view(name).substr(digest_length);
    const bool finished = suffix == entry_suffix;
    struct stat status {};
    if ((finished || suffix.starts_with(unfinished_suffix)) && ::lstat(next->path().c_str(), &status) == 0) {
      files.push_back({next->path(),
                       status.st_size,
                       {status.st_mtim.tv_sec, status.st_mtim.tv_nsec},
                       finished,
                       is_trusted(status)});
    }
  }
  return files;
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string folder_from_environment() {
  if (std::string folder = variable("MASKL_CACHE_DIR"); !folder.empty()) return folder;
  if (const std::string base = variable("XDG_CACHE_HOME"); base.starts_with('/')) return base + "/maskl";
  if (const std::string home = variable("HOME"); !home.empty()) return home + "/.cache/maskl";
  return "";
}

std::int64_t cap_from_environment() {
  const std::string text = variable("MASKL_CACHE_MAX_MIB");
  std::uint32_t mib = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), mib);
  const bool is_number = error == std::errc{} && end == text.data() + text.size();
  return (is_number ? mib : Disk::default_cap_mib) << 20;
}

}  // namespace

Disk Disk::from_environment() { return {folder_from_environment(), cap_from_environment()}; }

std::string Disk::path_of(const std::string& key) const { return fmt::format("{}/{}{}", folder_, key, entry_suffix); }

std::optional<std::string> Disk::read(const std::string& key) const {
  if (folder_.empty()) return {};
  const File file(::open(path_of(key).c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
  struct stat status {};
  if (!file.is_open() || ::fstat(file.descriptor(), &status) != 0) return {};
  if (!is_trusted(status) || status.st_size > cap_bytes_) return {};

  std::string bytes(static_cast<std::size_t>(status.st_size), '\0');
  if (!transfer(::read, file, bytes.data(), bytes.size())) return {};
  std::string contents = bytes.substr(bytes.find('\n') + 1);
  if (!bytes.starts_with(header_of(key, contents))) return {};
  ::futimens(file.descriptor(), nullptr);  // Eviction goes by this time.
  return contents;
}

void Disk::write(const std::string& key, std::string_view contents) const {
  const std::string bytes = header_of(key, contents).append(contents);
  if (folder_.empty() || std::ssize(bytes) > cap_bytes_) return;
  make_private_folders(folder_);

  std::string unfinished = fmt::format("{}/{}{}XXXXXX", folder_, key, unfinished_suffix);
  const File file(::mkostemp(unfinished.data(), O_CLOEXEC));
  if (!file.is_open()) return;
  const bool written = transfer(::write, file, bytes.data(), bytes.size());
  if (!written || std::rename(unfinished.c_str(), path_of(key).c_str()) != 0) ::unlink(unfinished.c_str());

  // Eviction reads the whole folder, so it runs once for each `interval` bytes that are written, on average. The key
  // draws the lot, which needs no count that processes share. It leaves room for the writes until the next.
  const std::int64_t interval = cap_bytes_ / evictions_per_cap;
  if (std::ssize(bytes) >= interval) {
    evict(cap_bytes_);
  } else if (std::hash<std::string>()(key) % static_cast<std::size_t>(interval) < bytes.size()) {
    evict(cap_bytes_ - spare_intervals * interval);
  }
}

void Disk::evict(std::int64_t kept_bytes) const {
  std::vector<Stored> files = files_in(folder_);
  std::ranges::sort(files, std::greater{}, &Stored::last_used);
  const std::time_t now = std::time(nullptr);
  std::int64_t newer_bytes = 0;
  for (const Stored& file : files) {
    if (file.finished) newer_bytes += file.bytes;
    const bool goes = file.finished ? newer_bytes > kept_bytes : now - file.last_used.first > abandoned_after_seconds;
    if (goes) ::unlink(file.path.c_str());
  }
}

/// It tries the nearest folder that exists, so that asking leaves none behind.
std::string Disk::obstacle_to_writing() const {
  if (folder_.empty()) return "none of MASKL_CACHE_DIR, XDG_CACHE_HOME and HOME is set";
  if (cap_bytes_ == 0) return "MASKL_CACHE_MAX_MIB is 0";
  std::error_code error;
  std::filesystem::path nearest = std::filesystem::absolute(folder_, error);
  while (!std::filesystem::exists(nearest, error) && nearest.has_relative_path()) nearest = nearest.parent_path();

  std::string trial = fmt::format("{}/{}{}XXXXXX", nearest.string(), digest_of("trial"), unfinished_suffix);
  const File file(::mkostemp(trial.data(), O_CLOEXEC));
  const bool is_written = file.is_open() && transfer(::write, file, trial.data(), trial.size());
  const std::error_code cause(errno, std::generic_category());
  if (file.is_open()) ::unlink(trial.c_str());
  return is_written ? "" : fmt::format("{}: {}", nearest.string(), cause.message());
}

experimental::CacheInfo Disk::info() const {
  experimental::CacheInfo info{.directory = folder_, .obstacle = obstacle_to_writing()};
  for (const Stored& file : files_in(folder_)) {
    info.entries += file.finished ? 1 : 0;
    info.bytes += file.bytes;
    info.ignored += file.finished && (!file.trusted || ::eaccess(file.path.c_str(), R_OK) != 0) ? 1 : 0;
  }
  return info;
}

void Disk::clear() const {
  for (const Stored& file : files_in(folder_)) ::unlink(file.path.c_str());
}

}  // namespace maskl::cache
