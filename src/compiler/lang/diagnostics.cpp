#include "compiler/lang/diagnostics.hpp"

#include <algorithm>
#include <vector>

namespace maskl::lang {
namespace {

/// Keeps messages plain ASCII, with one column for each byte.
std::string printable(std::string_view text) {
  std::string shown(text);
  for (char& letter : shown) {
    if (letter == '\t' || letter == '\r' || letter == '\n') letter = ' ';
    if (letter < ' ' || letter > '~') letter = '?';
  }
  return shown;
}

char lower_case(char letter) { return letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter; }

/// Insertions, deletions, replacements and swaps of neighbours, ignoring case.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  const std::size_t width = b.size() + 1;
  std::vector<std::size_t> cost((a.size() + 1) * width);
  for (std::size_t i = 0; i <= a.size(); ++i) {
    for (std::size_t j = 0; j <= b.size(); ++j) {
      const std::size_t at = i * width + j;
      cost[at] = std::max(i, j);
      if (i == 0 || j == 0) continue;
      const std::size_t replacement = lower_case(a[i - 1]) == lower_case(b[j - 1]) ? 0 : 1;
      cost[at] = std::min({cost[at - width] + 1, cost[at - 1] + 1, cost[at - width - 1] + replacement});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        cost[at] = std::min(cost[at], cost[at - 2 * width - 2] + 1);
      }
    }
  }
  return cost.back();
}

}  // namespace

std::string Text::quote(Extent extent) const {
  constexpr std::size_t longest = 48;
  const std::string_view text = view(extent);
  return text.size() <= longest ? printable(text) : printable(text.substr(0, longest - 3)) + "...";
}

void Text::raise(ErrorCode code, Extent extent, fmt::string_view format, fmt::format_args args) const {
  constexpr std::size_t context = 60;
  const std::string_view before = view({0, extent.begin});
  const std::size_t line_begin = before.rfind('\n') + 1;
  const std::size_t line_end = std::min(source.find('\n', extent.begin), source.size());
  const std::size_t first = extent.begin - std::min(extent.begin - line_begin, context);
  const std::size_t last = std::min(line_end, first + 2 * context);

  const std::string lead = first > line_begin ? "..." : "";
  std::string underline(lead.size() + extent.begin - first, ' ');
  underline += '^';
  underline.append(std::max(std::min(extent.end, last), extent.begin + 1) - extent.begin - 1, '~');
  throw Error(code,
              fmt::format("{}:{}:{}: {}\n{}{}{}\n{}", role(), std::ranges::count(before, '\n') + 1,
                          extent.begin - line_begin + 1, fmt::vformat(format, args), lead,
                          printable(view({first, last})), last < line_end ? "..." : "", underline),
              Span{is_score, extent.begin, extent.end});
}

std::string suggestion(std::string_view name, std::span<const std::string_view> candidates) {
  constexpr std::size_t longest = 64;
  std::string_view best;
  std::size_t best_distance = (name.size() + 1) / 3 + 2;
  for (const std::string_view candidate : candidates) {
    const std::size_t size = std::max(name.size(), candidate.size());
    if (size > longest || candidate == name) continue;
    const std::size_t distance = edit_distance(name, candidate);
    if (distance < best_distance && 2 * distance <= size) {
      best = candidate;
      best_distance = distance;
    }
  }
  return best.empty() ? "" : fmt::format("; did you mean '{}'?", best);
}

std::string counted(std::size_t count, std::string_view one, std::string_view many) {
  return fmt::format("{} {}", count, count == 1 ? one : many);
}

}  // namespace maskl::lang
