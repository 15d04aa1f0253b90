#include "rows.hpp"

#include <algorithm>
#include <cstring>
#include <string>
#include <utility>

#include "numbers.hpp"

namespace masklc {
namespace {

constexpr std::size_t npos = std::string_view::npos;

/// The first of ; tab , | that stands outside quotes, or else a space.
char separator_of(std::string_view line) {
  std::string unquoted;
  bool quoted = false;
  for (const char letter : line) {
    quoted ^= letter == '"';
    if (!quoted) unquoted += letter;
  }
  for (std::size_t at = 0; (at = unquoted.find(",\t", at)) != npos;) unquoted[++at] = ' ';
  for (const char separator : {';', '\t', ',', '|'}) {
    if (trimmed(unquoted).find(separator) != npos) return separator;
  }
  return ' ';
}

/// A # starts a comment, unless it is inside a cell or starts a spreadsheet's #N/A, #REF! or #NAME?.
bool starts_comment(std::string_view text, std::size_t at) {
  if (text[at] != '#' || (at > 0 && text[at - 1] != ' ')) return false;
  const std::size_t end = std::min(text.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ/0", at + 1), text.size());
  const std::string_view word = text.substr(at, end + 1 - at);
  return !word.starts_with("#N/A") && !word.ends_with('!') && !word.ends_with('?');
}

}  // namespace

Row split(std::string_view text, std::int64_t line, char separator) {
  Row row{line, text, separator};
  if (separator != '\t') text = trimmed(text);
  bool quoted = false;
  for (std::size_t begin = 0, at = 0; at <= text.size(); ++at) {
    quoted ^= at < text.size() && text[at] == '"';
    if (at < text.size() && (quoted || text[at] != separator)) continue;
    if (separator != ' ' || at > begin) row.cells.push_back(trimmed(text.substr(begin, at - begin), " \t\"'"));
    begin = at + 1;
  }
  while (text != "\"\"" && !row.cells.empty() && row.cells.back().empty()) row.cells.pop_back();
  return row;
}

std::vector<Row> rows_of(std::string_view text) {
  std::vector<Row> rows;
  for (std::int64_t line = 1; !text.empty();) {
    std::size_t length = 0;
    for (; length < text.size() && text[length] != '\n' && !starts_comment(text, length); ++length) {
      const bool opens_quotes =
          text[length] == '"' && (length == 0 || std::strchr(",;\t| ", text[length - 1]) != nullptr);
      for (bool quoted = opens_quotes; quoted && text.find('"', length + 1) != npos;) {
        length = text.find('"', length + 1);
        quoted = text.substr(length).starts_with("\"\"");  // a doubled quote stands for itself
        length += quoted ? 1 : 0;
      }
    }
    const std::string_view content = text.substr(0, length);
    if (Row row = split(content, line, separator_of(content)); !row.cells.empty()) rows.push_back(std::move(row));
    line += 1 + std::ranges::count(content, '\n');
    text.remove_prefix(std::min(text.find('\n', length), text.size() - 1) + 1);
  }
  while (!rows.empty() && rows.back().cells.back().empty()) rows.pop_back();
  return rows;
}

}  // namespace masklc
