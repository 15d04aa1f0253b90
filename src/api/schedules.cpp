#include "maskl/experimental_schedules.hpp"

#include "compiler/schedule/override.hpp"

namespace maskl::experimental {

void force_schedule(const std::string& words) { schedule::force(words); }

}  // namespace maskl::experimental
