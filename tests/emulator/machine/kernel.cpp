#include "emulator/machine/kernel.hpp"

#include <algorithm>

namespace maskl::emulator {

std::string Kernel::describe(u32 place) const {
  constexpr std::size_t longest = 120;
  const std::string_view text = code[place].text;
  return fmt::format("PTX line {}, `{}`", 1 + std::count(source.data(), text.data(), '\n'), text.substr(0, longest));
}

}  // namespace maskl::emulator
