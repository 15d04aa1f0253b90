#include "runtime/cache/cache.hpp"

#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <future>
#include <thread>

#include "cache/home.hpp"
#include "core/counters.hpp"
#include "core/lazy.hpp"

namespace maskl::test {
namespace {

using namespace std::chrono_literals;

constexpr uid_t nobody = 65534;

/// One that this process has not asked for, so that memory cannot answer.
Key new_key() {
  static int made = 0;
  return Key().add("number", std::to_string(made++));
}

std::string get(const Key& key, const std::string& built) {
  return *cache::get_or_build(key, [&] { return built; });
}

void write_file(const fs::path& path, const std::string& bytes) { std::ofstream(path, std::ios::binary) << bytes; }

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
  home.disk(1000).write(key.digest(), "rebuilt");  // A cache this small is swept at every write.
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

TEST_CASE("few writes read the whole folder, and yet the cap holds", "[cache]") {
  const Home home;
  constexpr std::int64_t cap = 1 << 18;
  const Disk disk = home.disk(cap);
  disk.write(new_key().digest(), "makes the folder");
  // Each sweep removes this.
  const fs::path remains = home.entry(new_key()) += "-unfinished-000000";
  int sweeps = 0;
  for (int i = 0; i < 1500; ++i) {
    if (!fs::exists(remains)) {
      ++sweeps;
      write_file(remains, "");
      fs::last_write_time(remains, fs::file_time_type::clock::now() - 1h);
    }
    disk.write(Key().add("small", std::to_string(i)).digest(), std::string(200, 'x'));
  }
  CHECK(sweeps < 150);
  CHECK(disk.info().bytes <= cap);
  CHECK(disk.info().bytes > cap / 2);
}

TEST_CASE("root's entries serve every user", "[cache]") {
  if (::geteuid() != 0) return;  // Only root can make one.
  const Home home;
  const Key key = new_key();
  home.disk().write(key.digest(), "code");
  for (fs::path path = home.entry(key); path != fs::temp_directory_path(); path = path.parent_path()) {
    fs::permissions(path, static_cast<fs::perms>(0755));
  }
  CHECK(status_of(start_child([&] { return ::setuid(nobody) == 0 && home.disk().read(key.digest()) == "code"; })) == 0);
}

TEST_CASE("a child forked while another thread builds finds nothing locked", "[cache][fork]") {
  const Home home;
  const Key key = new_key();
  const Lazy<std::string> lazy;
  std::atomic<bool> is_building = false;
  const auto build = [&] {
    is_building = true;
    std::this_thread::sleep_for(100ms);
    return std::string("built");
  };
  const auto ask = [&] {
    return lazy.get([&] { return std::make_unique<std::string>(*cache::get_or_build(key, build)); });
  };
  const std::jthread builder(ask);
  while (!is_building) std::this_thread::sleep_for(1ms);
  CHECK(status_of(start_child([&] {
          ::alarm(20);
          return ask() == "built" && get(key, "built again") == "built";
        })) == 0);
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
