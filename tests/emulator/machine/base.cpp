#include "emulator/machine/base.hpp"

namespace maskl::emulator {

void throw_fault(fmt::string_view format, fmt::format_args arguments) { throw Fault(fmt::vformat(format, arguments)); }

}  // namespace maskl::emulator
