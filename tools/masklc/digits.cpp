// A dense mask as `masklc eval` prints it: a digit for each pair, and perhaps its summary below.
#include <algorithm>

#include "failure.hpp"
#include "numbers.hpp"

namespace masklc {

std::optional<Numbers> parse_digits(std::string_view text, const Expected& expected, std::string_view origin) {
  std::vector<std::string_view> lines = lines_of(text);
  std::erase_if(lines, [](std::string_view line) { return line.empty() || line.starts_with('#'); });
  if (lines.empty() || expected.rank == 0) return std::nullopt;
  if (lines[0] == "b = 0, h = 0") {
    fail("{} is what 'masklc eval' prints for several sequences or heads; save those with -o FILE.npy", origin);
  }
  const bool has_summary = lines.back().starts_with("kept ");
  if (has_summary) lines.pop_back();
  const auto is_row = [&](std::string_view line) {
    return line.size() == lines[0].size() && line.find_first_not_of("01") == std::string_view::npos;
  };
  if (lines.empty() || !std::ranges::all_of(lines, is_row)) return std::nullopt;

  const std::int64_t height = std::ssize(lines), width = std::ssize(lines[0]);
  if (!has_summary) {
    // A vector may hold 10 and 11, but a table of one such column is as likely a picture.
    if (width == 1 || (expected.rank == 1 && height > 1)) return std::nullopt;
    if (std::ranges::none_of(lines, [](std::string_view line) { return line.starts_with('0'); })) {
      fail("{}: '{}' could be one number, or a digit for each value; put spaces between digits, or numbers in brackets",
           origin, lines[0].substr(0, 40));
    }
  }
  Numbers numbers{expected.rank == 1 && (height == 1 || width == 1) ? Shape{height * width} : Shape{height, width}};
  for (const std::string_view line : lines) {
    for (const char digit : line) numbers.values.push_back({.real = digit == '1' ? 1.0 : 0.0, .whole = digit - '0'});
  }
  return numbers;
}

}  // namespace masklc
