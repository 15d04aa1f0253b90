// What comes along when a list is copied from a program, a chat or a console.
#include <algorithm>

#include "failure.hpp"
#include "numbers.hpp"

namespace masklc {
namespace {

constexpr std::size_t npos = std::string_view::npos;

/// A bracket, or a call such as np.array( or c(.
bool opens_list(std::string_view text) {
  const std::size_t bracket = text.find_first_of("[({");
  return bracket != npos && text.find_first_of(" \t,;") > bracket;
}

/// In words, or empty. A title may look like "n = 3", but not when it is all that there is.
std::string wrapper_in(std::string_view line, bool is_only_line) {
  if (line.starts_with("```") || line.starts_with("~~~")) return fmt::format("a code fence ({})", line.substr(0, 20));
  if (line.starts_with("[,1]") || (line.starts_with("[1] ") && !line.ends_with(']'))) return "the labels that R prints";
  if (line.starts_with("c(")) return "R's c(...)";
  const std::size_t mark = std::min(line.find_first_of("=:"), line.find("<-"));
  if (mark == npos) return "";
  const std::string_view before = trimmed(line.substr(0, mark));
  const std::string_view after = trimmed(line.substr(mark + (line[mark] == '<' ? 2 : 1)));
  const std::string_view name = before.substr(0, 40);
  if (line[mark] == ':' && before.find('{') != npos) return fmt::format("a JSON object ({}: ...}})", name);
  // dtype= and device= are part of how NumPy and PyTorch print an array.
  if (before.find('(') != npos || before.find("],") != npos || before.ends_with("dtype")) return "";
  const bool is_value = line[mark] == ':' ? after.starts_with('[') : opens_list(after);
  if (!is_value && !(is_only_line && !after.empty())) return "";
  return line[mark] == ':' ? fmt::format("a JSON or YAML object ({}: ...)", name)
                           : fmt::format("an assignment ({} = ...)", name);
}

}  // namespace

void refuse_wrappers(std::string_view text, std::string_view origin) {
  std::vector<std::string_view> lines = lines_of(text);
  for (std::string_view& line : lines) line = trimmed(line.substr(0, std::min(line.find('#'), line.find("//"))));
  const auto filled = std::ssize(lines) - std::ranges::count(lines, "");
  // A wrapper starts before the values do, and cells further down may hold any text.
  bool is_in_object = false;
  for (std::size_t at = 0; at < lines.size(); ++at) {
    const std::string_view line = lines[at];
    if (line.empty()) continue;
    const bool is_member = is_in_object && line.find(':') != npos;
    const std::string wrapper = is_member ? fmt::format("a JSON object ({{{}: ...}})",
                                                        line.substr(0, std::min<std::size_t>(line.find(':'), 40)))
                                          : wrapper_in(line, filled == 1);
    if (!wrapper.empty())
      fail("{}, line {}: the values are wrapped in {}; keep only the values", origin, at + 1, wrapper);
    is_in_object = line.ends_with('{');
    if (line.find_first_of("0123456789") != npos && line.find_first_of(",;\t") != npos) return;
  }
}

}  // namespace masklc
