// Text as rows of cells, whatever separates them.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace masklc {

struct Row {
  std::int64_t line = 0;
  std::string_view text{};
  char separator = ' ';
  std::vector<std::string_view> cells{};
};

/// Empty cells at the end of the line are dropped, except a lone "", which is how CSV writes a missing value.
Row split(std::string_view text, std::int64_t line, char separator);

/// Those that hold anything but a comment. Each finds its own separator.
std::vector<Row> rows_of(std::string_view text);

}  // namespace masklc
