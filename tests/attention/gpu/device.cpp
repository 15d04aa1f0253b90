#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "attention/harness/arena.hpp"

maskl::Device maskl::test::tested_device() { return Device::cuda(); }

int status_before_tests() {
  const maskl::experimental::Finding gpu = maskl::experimental::environment().gpu;
  if (gpu.found) return 0;
  const char* required = std::getenv("MASKL_REQUIRE_GPU");
  const bool fails = required != nullptr && std::string_view(required) == "1";
  std::printf("%s: %s\n", fails ? "failed" : "skipped", gpu.detail.c_str());
  return fails ? 1 : 77;
}
