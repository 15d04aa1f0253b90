// What the fuzz targets share. tools/checks/fuzz.sh builds and runs them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string_view>

/// Each target defines it, and entry.cpp hands it libFuzzer's inputs.
void fuzz(std::string_view input);

/// libFuzzer saves the input when the process aborts.
inline void require(bool holds, std::string_view fact) {
  if (holds) return;
  std::fprintf(stderr, "It does not hold that %.*s\n", static_cast<int>(fact.size()), fact.data());
  std::abort();
}

/// Removes the input's first byte, with which a target chooses what to do.
inline unsigned take_choice(std::string_view& input) {
  if (input.empty()) return 0;
  const auto choice = static_cast<unsigned char>(input.front());
  input.remove_prefix(1);
  return choice;
}
