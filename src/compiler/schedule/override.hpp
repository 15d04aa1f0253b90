// Lets tests and benchmarks run schedules that the cost model would not pick.
#pragma once

#include <string_view>

namespace maskl::schedule {

/// `words` are separated by commas, and empty ends the override. Until the first call they are MASKL_SCHEDULE's.
void force(std::string_view words);

/// Whether one of the words is part of a kernel's name, which then wins wherever it can run. "split" is part of none,
/// and makes kernels split whatever they can. A last word that starts with "=" is one whole name, commas and all.
bool is_forced(std::string_view name);
bool forces_anything();
inline bool forces_split() { return is_forced("split"); }

}  // namespace maskl::schedule
