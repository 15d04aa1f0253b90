// The language fuzzer's checks of the choice of schedule.
#pragma once

#include <random>
#include <string>

#include "passes/tile_machine.hpp"

namespace maskl::test {

/// Draws a GPU, types, shapes and a forced word, and checks the schedule that such a call gets. `derived` is the same
/// program with derivatives, or null. Returns the source of one of the modules that the program may need.
std::string check_schedule(const Compiled& compiled, const passes::Optimised* derived, std::mt19937_64& random);

}  // namespace maskl::test
