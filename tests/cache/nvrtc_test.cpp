// Which NVRTC is chosen and what is said about it, with stand-ins. A process chooses once, so each trial is a child.
#include <dlfcn.h>

#include <cstdio>
#include <functional>

#include "backends/cuda/backend.hpp"
#include "backends/cuda/driver/images.hpp"
#include "cache/home.hpp"
#include "core/counters.hpp"

namespace maskl::test {
namespace {

fs::path install(const Home& home, const std::string& version) {
  fs::path folder = home.folder().parent_path() / version;
  fs::create_directories(folder);
  fs::copy(MASKL_MOCK_NVRTC, folder / ("libnvrtc.so." + version.substr(0, 2)), fs::copy_options::skip_existing);
  return folder;
}

/// What a child returns or throws, after what it writes to standard error.
std::string words_of(const Home& home, const std::function<std::string()>& action) {
  const fs::path path = home.folder().parent_path() / "words";
  REQUIRE(status_of(start_child([&] {
            if (std::freopen(path.c_str(), "w", stderr) == nullptr) return false;
            ::unsetenv("MASKL_NVRTC_DIR");
            try {
              std::fputs(action().c_str(), stderr);
            } catch (const Error& error) {
              std::fputs(error.what(), stderr);
            }
            return std::fflush(stderr) == 0;
          })) == 0);
  return read_file(path);
}

void pretend_driver(const char* version) {
  ::setenv("MASKL_EMULATOR_DRIVER", version, 1);
  ::dlopen(MASKL_EMULATOR, RTLD_NOW);
}

bool has(const std::string& text, const std::string& words) { return text.find(words) != std::string::npos; }

}  // namespace

TEST_CASE("another NVRTC compiles anew, be it another release or a patch of the same", "[cache]") {
  const Home home;
  const auto compiles = [&](const std::string& version) {
    const fs::path folder = install(home, version);
    return words_of(home, [&] {
             ::setenv("MASKL_NVRTC_DIR", folder.c_str(), 1);
             const std::int64_t before = counted::compilations;
             const std::string cubin = cuda::cached_image("source", "sm_90a")->bytes;
             return cubin + std::to_string(counted::compilations - before);
           }) == version.substr(3) + "1";
  };
  CHECK(compiles("13.1"));
  CHECK(!compiles("13.1"));
  CHECK(compiles("13.2"));
  std::ofstream(install(home, "13.2") / "libnvrtc.so.13", std::ios::app) << "a patch";
  CHECK(compiles("13.2"));
  CHECK(experimental::cache_info().entries == 3);
}

TEST_CASE("the search passes over an NVRTC that is old, or too new for the driver", "[nvrtc]") {
  const Home home;
  const auto chosen = [&](const char* driver, const std::vector<std::string>& versions) {
    for (const std::string& version : versions) install(home, version);
    return words_of(home, [&] {
      pretend_driver(driver);
      for (const std::string& version : versions) experimental::add_nvrtc_directory(install(home, version));
      return cuda::find_nvrtc().detail.substr(0, 10);
    });
  };
  CHECK(chosen("13000", {"12.0", "12.8", "13.1", "12.9"}) == "NVRTC 13.1");
  CHECK(chosen("12040", {"13.1", "12.6", "12.9"}) == "NVRTC 12.9");
}

TEST_CASE("an NVRTC that cannot serve is refused with the way out", "[nvrtc]") {
  const Home home;
  const fs::path old = install(home, "12.0");
  const fs::path recent = install(home, "13.1");
  CHECK(has(words_of(home,
                     [&] {
                       ::setenv("MASKL_NVRTC_DIR", old.c_str(), 1);
                       return cuda::cached_image("source", "sm_90a")->bytes;
                     }),
            "NVRTC 12.0 is too old for this kernel; run `pip install"));
  const std::string gpu = words_of(home, [&] {
    pretend_driver("12040");
    ::setenv("MASKL_NVRTC_DIR", recent.c_str(), 1);
    return cuda::find_gpu().detail;
  });
  CHECK(has(gpu, "the driver is for CUDA 12.4, and cannot load kernels from NVRTC 13.1"));
  CHECK(has(gpu, "nvidia-cuda-nvrtc-cu12"));
}

TEST_CASE("serialised kernels get one warning in each process, from the cache too", "[nvrtc]") {
  const Home home;
  const auto said_with = [&](const char* version) {
    const fs::path folder = install(home, version);
    return words_of(home, [&] {
      ::setenv("MASKL_NVRTC_DIR", folder.c_str(), 1);
      cuda::images_of({"one", "two"}, "sm_90a");
      return cuda::find_nvrtc().detail;
    });
  };
  const std::string said = said_with("12.6");
  CHECK(said.rfind("maskl: warning: NVRTC 12.6 serialised") == 0);
  CHECK(has(said, "it serialises wgmma"));
  CHECK(said_with("12.6") == said);
  CHECK(!has(said_with("12.9"), "serialise"));
}

}  // namespace maskl::test
