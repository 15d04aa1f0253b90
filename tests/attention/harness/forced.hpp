// Runs schedules on small inputs, for which the cost model would never pick them.
#pragma once

#include <string>

#include "maskl/experimental_schedules.hpp"

namespace maskl::test {

class Forced {
 public:
  explicit Forced(const std::string& words) { experimental::force_schedule(words); }
  ~Forced() { experimental::force_schedule(""); }
  Forced(const Forced&) = delete;
  Forced& operator=(const Forced&) = delete;
};

}  // namespace maskl::test
