// What this process has done, for experimental::counters().
#pragma once

#include <atomic>
#include <cstdint>

namespace maskl::counted {

inline std::atomic<std::int64_t> compilations{0};
inline std::atomic<std::int64_t> disk_hits{0};

}  // namespace maskl::counted
