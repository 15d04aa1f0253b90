// How much of the machine this process may use.
#pragma once

#include <filesystem>
#include <optional>

namespace maskl::cpu {

/// OMP_NUM_THREADS if it is set; else the cores that this process may run on, held to its cgroups' quota.
int default_threads();

/// The least CPU quota of this process's cgroups and their ancestors, in cores and rounded up. /proc and /sys are
/// looked for under `root`.
std::optional<int> cgroup_quota(const std::filesystem::path& root);

}  // namespace maskl::cpu
