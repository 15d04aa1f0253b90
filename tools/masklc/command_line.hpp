#pragma once

#include <string>
#include <vector>

#include "options.hpp"
#include "report.hpp"

namespace masklc {

using Command = Report (*)(const Options&);

/// Fills `options` and returns the command to run, or null once it has printed help or the version.
/// Wrong usage throws UsageError.
Command parse_command_line(std::vector<std::string> arguments, Options& options);

}  // namespace masklc
