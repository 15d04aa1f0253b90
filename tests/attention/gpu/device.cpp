#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "attention/harness/arena.hpp"

maskl::Device maskl::test::tested_device() { return Device::cuda(); }

/// MASKL_REQUIRE_GPU is 1 to demand a real GPU, or "emulator" to demand that.
int status_before_tests() {
  const maskl::experimental::Finding gpu = maskl::experimental::environment().gpu;
  const char* value = std::getenv("MASKL_REQUIRE_GPU");
  const std::string_view required = value != nullptr ? value : "";
  const bool is_emulated = gpu.detail.starts_with("MaskL emulator");
  if (gpu.found && required != (is_emulated ? "1" : "emulator")) return 0;
  const bool fails = required == "1" || required == "emulator";
  if (fails) std::printf("failed: MASKL_REQUIRE_GPU=%s is not met: %s\n", value, gpu.detail.c_str());
  if (!fails) std::printf("skipped: %s\n", gpu.detail.c_str());
  return fails ? 1 : 77;
}
