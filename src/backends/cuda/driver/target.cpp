#include "backends/cuda/driver/target.hpp"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <string_view>

#include "backends/cuda/backend.hpp"
#include "core/fail.hpp"

namespace maskl::cuda {
namespace {

constexpr int oldest_capability = 75;
constexpr int least_shared_kib = 64;
constexpr int most_shared_kib = 227;

/// 0 unless all of the text is a number.
int number_in(std::string_view text) {
  int number = 0;
  return std::from_chars(text.data(), text.data() + text.size(), number).ptr == text.data() + text.size() ? number : 0;
}

struct Overrides {
  bool is_portable = false;
  int instruction_set = 0;
  int shared_kib = most_shared_kib;
  bool suits_sanitizer = false;
};

Overrides read_overrides() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return std::string_view(value != nullptr ? value : "");
  };
  Overrides given;
  const std::string_view family = variable("MASKL_KERNEL_FAMILY");
  given.is_portable = !family.empty();
  if (family == "sm_75" || family == "sm_80") {
    given.instruction_set = number_in(family.substr(3));
  } else if (given.is_portable && family != "portable") {
    fail(ErrorCode::argument, "MASKL_KERNEL_FAMILY must be portable, sm_80 or sm_75; got '{}'", family);
  }
  if (const std::string_view cap = variable("MASKL_SHARED_KIB"); !cap.empty()) {
    given.shared_kib = std::min(number_in(cap), most_shared_kib);
    if (given.shared_kib < least_shared_kib) {
      fail(ErrorCode::argument, "MASKL_SHARED_KIB must be a number from {} up; got '{}'", least_shared_kib, cap);
    }
  }
  given.suits_sanitizer = variable("MASKL_SANITIZER") == "1";
  return given;
}

/// Read once, since plans and the kernels that run from them must agree.
const Overrides& overrides() {
  static const Overrides given = read_overrides();
  return given;
}

int capability_of(const std::string& arch) {
  const std::size_t digits = arch.size() - 3 - (arch.ends_with('a') || arch.ends_with('f') ? 1 : 0);
  const int capability = arch.starts_with("sm_") ? number_in(std::string_view(arch).substr(3, digits)) : 0;
  if (capability <= 0) fail(ErrorCode::argument, "a GPU architecture is named like sm_86 or sm_90a; got '{}'", arch);
  return capability;
}

int shared_kib_of(int capability) {
  if (capability < 80) return least_shared_kib;
  if (capability == 80 || capability == 87) return 163;
  return capability >= 90 && capability < 120 ? most_shared_kib : 99;
}

Target target_of(const std::string& arch, int capability, int shared_bytes, int l2_bytes, int multiprocessors) {
  if (capability < oldest_capability) {
    fail(ErrorCode::unsupported, "attention needs a GPU of sm_{} (Turing) or newer, not {}", oldest_capability, arch);
  }
  const Overrides& given = overrides();
  if (given.instruction_set > capability) {
    fail(ErrorCode::unsupported, "MASKL_KERNEL_FAMILY asks for instructions of sm_{}, which {} lacks",
         given.instruction_set, arch);
  }
  return {arch,
          given.instruction_set != 0 ? given.instruction_set : capability,
          arch == "sm_90a" && !given.is_portable,
          std::min(shared_bytes, given.shared_kib << 10),
          l2_bytes,
          multiprocessors};
}

}  // namespace

Target Target::of(const Gpu& gpu) {
  return target_of(gpu.arch(), gpu.capability, gpu.shared_bytes, gpu.l2_bytes, gpu.multiprocessors);
}

Target Target::named(const std::string& arch) {
  const int capability = capability_of(arch);
  return target_of(arch, capability, shared_kib_of(capability) << 10, 50 << 20, 132);
}

std::string arch_of_gpus(const std::string& name) { return Target::named(arch_of(capability_of(name))).arch; }

int forced_instruction_set() { return overrides().instruction_set; }
bool suits_sanitizer() { return overrides().suits_sanitizer; }

}  // namespace maskl::cuda
