#include "backends/cpu/cores.hpp"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <limits>
#include <string>
#include <thread>

namespace maskl::cpu {
namespace {

namespace fs = std::filesystem;

constexpr int unlimited = std::numeric_limits<int>::max();

/// Version 2 keeps both numbers in one file, and writes "max" for no quota. Version 1 has two files, and writes -1.
int quota_in(const fs::path& folder) {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return unlimited;
  return static_cast<int>(std::min<std::int64_t>((quota - 1) / period + 1, unlimited));
}

int allowed_cores() {
  cpu_set_t cores;
  if (::sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return static_cast<int>(std::max(1U, std::thread::hardware_concurrency()));
}

}  // namespace

std::optional<int> cgroup_quota(const fs::path& root) {
  int least = unlimited;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, group;
       std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, group);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    // A container may have its own group mounted as the top, and then the folders below do not exist.
    fs::path folder = root / "sys/fs/cgroup" / (controllers.empty() ? "" : "cpu");
    least = std::min(least, quota_in(folder));
    for (const fs::path& name : fs::path(group).relative_path()) least = std::min(least, quota_in(folder /= name));
  }
  return least == unlimited ? std::nullopt : std::optional(least);
}

int default_threads() {
  // Of a list for nested levels, the first number is the outermost.
  int asked = 0;
  if (const char* text = std::getenv("OMP_NUM_THREADS")) std::from_chars(text, text + std::strlen(text), asked);
  if (asked > 0) return asked;

  static std::atomic<int> quota{0};
  if (quota == 0) quota = cgroup_quota("/").value_or(unlimited);
  return std::min(allowed_cores(), quota.load());
}

}  // namespace maskl::cpu
