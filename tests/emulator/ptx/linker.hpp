// Decodes a kernel and the functions that it calls, and gives their names registers and addresses.
#pragma once

#include "emulator/ptx/module.hpp"

namespace maskl::emulator {

/// The module must outlive the kernel.
Kernel link(const Module& module, std::string_view name);

}  // namespace maskl::emulator
