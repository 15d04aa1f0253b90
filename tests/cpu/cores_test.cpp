#include "backends/cpu/cores.hpp"

#include <cstdlib>
#include <fstream>
#include <map>
#include <string>

#include "support/catch.hpp"

namespace maskl::test {
namespace {

namespace fs = std::filesystem;

std::optional<int> quota_with(const std::string& membership, std::map<std::string, std::string> files) {
  std::string root = fs::temp_directory_path() / "maskl-cores-test-XXXXXX";
  REQUIRE(::mkdtemp(root.data()) != nullptr);
  files["../../../proc/self/cgroup"] = membership;
  for (const auto& [name, text] : files) {
    const fs::path path = (fs::path(root) / "sys/fs/cgroup" / name).lexically_normal();
    fs::create_directories(path.parent_path());
    std::ofstream(path) << text;
  }
  const std::optional<int> quota = cpu::cgroup_quota(root);
  fs::remove_all(root);
  return quota;
}

}  // namespace

TEST_CASE("the least quota of a process's cgroups counts, in either version", "[threads]") {
  CHECK(!quota_with("0::/\n", {{"cpu.max", "max 100000\n"}}));
  CHECK(quota_with("0::/\n", {{"cpu.max", "250000 100000\n"}}) == 3);
  CHECK(quota_with("0::/a/b\n", {{"a/cpu.max", "200000 100000\n"}, {"a/b/cpu.max", "800000 100000\n"}}) == 2);
  const std::string version_1 = "5:cpuset:/\n4:cpu,cpuacct:/docker/x\n";
  CHECK(quota_with(version_1, {{"cpu/cpu.cfs_quota_us", "50000\n"}, {"cpu/cpu.cfs_period_us", "100000\n"}}) == 1);
  CHECK(!quota_with(version_1, {{"cpu/cpu.cfs_quota_us", "-1\n"}, {"cpu/cpu.cfs_period_us", "100000\n"}}));
}

TEST_CASE("OMP_NUM_THREADS sets the default number of threads", "[threads]") {
  ::setenv("OMP_NUM_THREADS", "77,2", 1);
  CHECK(cpu::default_threads() == 77);
  ::setenv("OMP_NUM_THREADS", "many", 1);
  const int ignoring = cpu::default_threads();
  ::unsetenv("OMP_NUM_THREADS");
  CHECK(ignoring == cpu::default_threads());
}

}  // namespace maskl::test
