#include "emulator/machine/card.hpp"

#include <charconv>
#include <cstdlib>
#include <cstring>

namespace maskl::emulator {
namespace {

u32 setting(const char* name, u32 usual, u32 least) {
  const char* text = std::getenv(name);
  if (text == nullptr || *text == '\0') return usual;
  const char* end = text + std::strlen(text);
  u32 value = 0;
  const auto [stop, error] = std::from_chars(text, end, value);
  if (error != std::errc{} || stop != end || value < least) {
    fault("{} must be a whole number from {} up, not '{}'", name, least, text);
  }
  return value;
}

u32 usual_shared_bytes(u32 capability) {
  switch (capability) {
    case 75: return 64 << 10;
    case 80:
    case 87: return 163 << 10;
    case 90:
    case 100:
    case 103: return 227 << 10;
    default: return 99 << 10;
  }
}

}  // namespace

const Card& card() {
  static const Card chosen = [] {
    const u32 capability = setting("MASKL_EMULATOR_SM", 90, 75);
    return Card{capability, setting("MASKL_EMULATOR_SM_COUNT", 3, 1),
                setting("MASKL_EMULATOR_SHARED_BYTES", usual_shared_bytes(capability), default_shared_bytes),
                setting("MASKL_EMULATOR_L2_BYTES", 512 << 10, 0), setting("MASKL_EMULATOR_SEED", 1, 0)};
  }();
  return chosen;
}

}  // namespace maskl::emulator
