#include "runtime/cache/cache.hpp"

#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <future>
#include <thread>

#include "backends/cuda/driver/nvrtc.hpp"
#include "core/counters.hpp"
#include "runtime/cache/disk.hpp"
#include "support/catch.hpp"

namespace maskl::test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using cache::Disk;
using cache::Key;

constexpr uid_t nobody = 65534;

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

/// One that this process has not asked for, so that memory cannot answer.
Key new_key() {
  static int made = 0;
  return Key().add("number", std::to_string(made++));
}

std::string get(const Key& key, const std::string& built) {
  return *cache::get_or_build(key, [&] { return built; });
}

std::string read_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

void write_file(const fs::path& path, const std::string& bytes) { std::ofstream(path, std::ios::binary) << bytes; }

template <class Action>
pid_t start_child(Action action) {
  const pid_t child = ::fork();
  if (child == 0) ::_exit(action() ? 0 : 1);
  return child;
}

int status_of(pid_t child) {
  int status = 0;
  REQUIRE(::waitpid(child, &status, 0) == child);
  return status;
}

void limit_files_to(rlim_t bytes) {
  const rlimit size{bytes, bytes};
  const rlimit no_core{0, 0};
  ::setrlimit(RLIMIT_FSIZE, &size);
  ::setrlimit(RLIMIT_CORE, &no_core);
}

}  // namespace

TEST_CASE("a key changes with any field, and with where fields divide", "[cache]") {
  const std::string digest = Key().add("source", "ab").add("nvrtc", "12.8").digest();
  CHECK(digest.size() == 32);
  CHECK(digest == Key().add("source", "ab").add("nvrtc", "12.8").digest());
  CHECK(digest != Key().add("source", "ab").add("nvrtc", "13.0").digest());
  CHECK(digest != Key().add("source", "a").add("bnvrtc", "12.8").digest());
}

TEST_CASE("an entry is built once, then comes from memory, or from disk in another process", "[cache]") {
  const Home home;
  const Key key = new_key();
  const std::string binary("a\0\nb", 4);
  CHECK(status_of(start_child([&] { return get(key, binary) == binary; })) == 0);
  const std::int64_t hits = counted::disk_hits;
  CHECK(get(key, "built again") == binary);
  CHECK(get(key, "built again") == binary);
  CHECK(counted::disk_hits == hits + 1);
}

TEST_CASE("no truncation, flipped bit or renaming of an entry goes unnoticed", "[cache]") {
  const Home home;
  const Key key = new_key();
  home.disk().write(key.digest(), "machine code");
  const std::string whole = read_file(home.entry(key));
  REQUIRE(home.disk().read(key.digest()) == "machine code");
  const Key other = new_key();
  fs::copy(home.entry(key), home.entry(other));
  CHECK(!home.disk().read(other.digest()));

  for (std::size_t i = 0; i < whole.size(); ++i) {
    std::string flipped = whole;
    flipped[i] = static_cast<char>(flipped[i] ^ 1 << i % 8);
    for (const std::string& damaged : {whole.substr(0, i), flipped}) {
      write_file(home.entry(key), damaged);
      CHECK(!home.disk().read(key.digest()));
    }
  }
  CHECK(get(key, "rebuilt") == "rebuilt");
  CHECK(home.disk().read(key.digest()) == "rebuilt");
}

TEST_CASE("the cache is private, and ignores an entry that others could write", "[cache]") {
  const Home home;
  const Key key = new_key();
  home.disk().write(key.digest(), "code");
  CHECK(fs::status(home.folder()).permissions() == fs::perms::owner_all);
  CHECK(fs::status(home.entry(key)).permissions() == (fs::perms::owner_read | fs::perms::owner_write));
  fs::permissions(home.entry(key), fs::perms::others_write, fs::perm_options::add);
  CHECK(!home.disk().read(key.digest()));
}

TEST_CASE("a link, a pipe or another user's file in an entry's place is a miss", "[cache]") {
  const Home home;
  const Key key = new_key();
  const fs::path entry = home.entry(key);
  home.disk().write(key.digest(), "code");
  if (::chown(entry.c_str(), nobody, nobody) == 0) CHECK(!home.disk().read(key.digest()));  // Only root can do that.

  home.disk().write(key.digest(), "code");
  fs::rename(entry, home.folder() / "elsewhere");
  fs::create_symlink("elsewhere", entry);
  CHECK(!home.disk().read(key.digest()));

  fs::remove(entry);
  REQUIRE(::mkfifo(entry.c_str(), S_IRWXU) == 0);
  CHECK(get(key, "rebuilt") == "rebuilt");
  CHECK(home.disk().read(key.digest()) == "rebuilt");
}

TEST_CASE("a read-only folder still serves its entries, and new ones stay in memory", "[cache]") {
  const Home home;
  const Key stored = new_key();
  const Key fresh = new_key();
  fs::permissions(home.folder().parent_path().parent_path(), fs::perms::all);
  CHECK(status_of(start_child([&] {
          if (::geteuid() == 0 && ::setuid(nobody) != 0) return false;  // Nothing is read-only to root.
          home.disk().write(stored.digest(), "stored");
          fs::permissions(home.folder(), fs::perms::owner_read | fs::perms::owner_exec);
          return get(stored, "built") == "stored" && get(fresh, "first") == "first" && get(fresh, "second") == "first";
        })) == 0);
  CHECK(home.files() == 1);
  fs::permissions(home.folder(), fs::perms::owner_all);
}

TEST_CASE("another NVRTC compiles anew, be it another release or a patch of the same", "[cache]") {
  const Home home;
  const fs::path library = home.folder().parent_path() / "libnvrtc.so.13";
  fs::create_directories(library.parent_path());
  fs::copy(MASKL_MOCK_NVRTC, library);
  const auto compiles = [&](const char* minor_version) {
    return 0 == status_of(start_child([&] {
             ::setenv("MASKL_NVRTC_DIR", library.parent_path().c_str(), 1);
             ::setenv("MOCK_NVRTC_MINOR", minor_version, 1);
             const std::int64_t before = counted::compilations;
             return *cuda::cached_image("source", "sm_90a") == minor_version && counted::compilations == before + 1;
           }));
  };
  CHECK(compiles("1"));
  CHECK(!compiles("1"));
  CHECK(compiles("2"));
  std::ofstream(library, std::ios::app) << "a patch";
  CHECK(compiles("2"));
  CHECK(experimental::cache_info().entries == 3);
}

TEST_CASE("a folder that cannot be made leaves entries in memory", "[cache]") {
  const Home home;
  write_file(home.folder().parent_path(), "a file, where a folder should be");
  const Key key = new_key();
  CHECK(get(key, "first") == "first");
  CHECK(get(key, "second") == "first");
  CHECK(experimental::cache_info().entries == 0);
}

TEST_CASE("a write that runs out of room leaves nothing behind", "[cache]") {
  const Home home;
  const std::string large(5000, 'x');
  CHECK(status_of(start_child([&] {
          std::signal(SIGXFSZ, SIG_IGN);
          limit_files_to(1000);
          return get(new_key(), large) == large;
        })) == 0);
  CHECK(home.files() == 0);
}

TEST_CASE("a process killed in mid-write leaves no entry, and its remains are swept later", "[cache]") {
  const Home home;
  const Key key = new_key();
  const int status = status_of(start_child([&] {
    limit_files_to(1000);
    return !get(key, std::string(5000, 'x')).empty();
  }));
  REQUIRE(WIFSIGNALED(status));
  REQUIRE(home.files() == 1);
  CHECK(experimental::cache_info().entries == 0);
  fs::last_write_time(*fs::directory_iterator(home.folder()), fs::file_time_type::clock::now() - 1h);
  CHECK(get(key, "rebuilt") == "rebuilt");
  CHECK(home.files() == 1);
  CHECK(experimental::cache_info().entries == 1);
}

TEST_CASE("16 processes that start at once all get a whole entry", "[cache]") {
  const Home home;
  const Key key = new_key();
  const std::string large(300'000, 'k');
  std::vector<pid_t> children(16);
  for (pid_t& child : children) child = start_child([&] { return get(key, large) == large; });
  for (const pid_t child : children) CHECK(status_of(child) == 0);
  CHECK(home.files() == 1);
  CHECK(home.disk().read(key.digest()) == large);
}

TEST_CASE("threads that ask for one key build it once, and other keys do not wait", "[cache]") {
  const Home home;
  const Key slow = new_key();
  std::promise<void> go_on;
  std::atomic<int> builds = 0;
  const auto build = [&, signal = go_on.get_future().share()] {
    ++builds;
    signal.wait();
    return std::string("slow");
  };
  std::vector<std::future<std::string>> results(8);
  for (auto& result : results)
    result = std::async(std::launch::async, [&] { return *cache::get_or_build(slow, build); });
  while (builds == 0) std::this_thread::sleep_for(1ms);
  CHECK(get(new_key(), "quick") == "quick");
  go_on.set_value();
  for (auto& result : results) CHECK(result.get() == "slow");
  CHECK(builds == 1);
}

TEST_CASE("a build that fails is not remembered", "[cache]") {
  const Home home;
  const Key key = new_key();
  CHECK_THROWS_AS(cache::get_or_build(key, []() -> std::string { throw Error(ErrorCode::compiler, "no"); }), Error);
  CHECK(get(key, "second try") == "second try");
}

TEST_CASE("the cap evicts the entries that were used longest ago", "[cache]") {
  const Home home;
  const Disk disk = home.disk(3500);
  const std::array keys{new_key(), new_key(), new_key(), new_key()};
  const std::string contents(1000, 'x');
  for (int i = 0; i < 3; ++i) {
    disk.write(keys[i].digest(), contents);
    fs::last_write_time(home.entry(keys[i]), fs::file_time_type::clock::now() - (9 - i) * 1h);
  }
  CHECK(disk.read(keys[0].digest()));
  disk.write(keys[3].digest(), contents);
  for (int i = 0; i < 4; ++i) CHECK(fs::exists(home.entry(keys[i])) == (i != 1));
}

TEST_CASE("clearing removes the cache's own files and no others", "[cache]") {
  const Home home;
  get(new_key(), "one");
  get(new_key(), "two");
  write_file(home.folder() / "causal.maskl", "q >= kv");
  const experimental::CacheInfo held = experimental::clear_cache();
  CHECK(held.directory == home.folder());
  CHECK(held.entries == 2);
  CHECK(held.bytes > 6);
  CHECK(home.files() == 1);
  CHECK(read_file(home.folder() / "causal.maskl") == "q >= kv");
}

TEST_CASE("the environment chooses the folder and the cap", "[cache]") {
  const Home home;
  ::setenv("MASKL_CACHE_MAX_MIB", "0", 1);
  get(new_key(), "not stored");
  ::unsetenv("MASKL_CACHE_MAX_MIB");
  CHECK(!fs::exists(home.folder()));

  ::unsetenv("MASKL_CACHE_DIR");
  ::setenv("XDG_CACHE_HOME", home.folder().c_str(), 1);
  CHECK(experimental::cache_info().directory == home.folder() / "maskl");
  ::setenv("XDG_CACHE_HOME", "relative", 1);
  ::setenv("HOME", home.folder().c_str(), 1);
  CHECK(experimental::cache_info().directory == home.folder() / ".cache" / "maskl");
}

}  // namespace maskl::test
