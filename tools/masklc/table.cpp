// Tables of numbers, as spreadsheets, pandas and numpy.savetxt write them, or as people type them.
#include <algorithm>
#include <array>
#include <cstring>

#include "failure.hpp"
#include "numbers.hpp"

namespace masklc {
namespace {

constexpr std::size_t npos = std::string_view::npos;

struct Row {
  std::int64_t line = 0;
  std::string_view text{};
  char separator = ' ';
  std::vector<std::string_view> cells{};
};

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

/// Empty cells at the end of the line are dropped, except a lone "", which is how CSV writes a missing value.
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

/// A # starts a comment, unless it is inside a cell or starts a spreadsheet's #N/A, #REF! or #NAME?.
bool starts_comment(std::string_view text, std::size_t at) {
  if (text[at] != '#' || (at > 0 && text[at - 1] != ' ')) return false;
  const std::size_t end = std::min(text.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ/0", at + 1), text.size());
  const std::string_view word = text.substr(at, end + 1 - at);
  return !word.starts_with("#N/A") && !word.ends_with('!') && !word.ends_with('?');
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

bool is_word(std::string_view cell) {
  constexpr std::array<std::string_view, 4> gaps{"na", "n/a", "null", "none"};
  return !cell.empty() && std::strchr("0123456789+-.#([$~<>?", cell[0]) == nullptr && !parse_number(cell) &&
         std::ranges::count(gaps, lower_case(cell)) == 0;
}

/// pandas leaves the name of its index empty, and numbers unnamed columns from 0.
bool is_numbered_header(const Row& row) {
  for (std::size_t column = 0; column < row.cells.size(); ++column) {
    if (row.cells[column] != (column == 0 ? "" : std::to_string(column - 1))) return false;
  }
  return true;
}

/// A title, or the names of columns.
bool is_heading(const Row& row) {
  return 2 * std::ranges::count_if(row.cells, is_word) >= std::ssize(row.cells) || is_numbered_header(row);
}

/// Directly above the numbers, a line such as "about 3" is more likely a bad value than a title.
bool may_be_data(const Row& heading) {
  const auto is_numeric = [](std::string_view cell) { return parse_number(cell).has_value(); };
  return is_numbered_header(heading) ? heading.cells.size() == 1 : std::ranges::any_of(heading.cells, is_numeric);
}

class TableReader {
 public:
  TableReader(std::string_view text, const Expected& expected, std::string_view origin)
      : rows_(rows_of(text)), expected_(expected), origin_(origin) {
    if (!pick_named_column()) drop_headings();
    if (rows_.empty()) fail("{} holds no numbers", origin_);
    drop_labels();
  }

  Numbers read() const {
    Numbers numbers;
    for (const Row& row : rows_) {
      for (const std::string_view cell : row.cells) numbers.values.push_back(number(cell, row));
    }
    numbers.shape = shape(std::ssize(numbers.values));
    return numbers;
  }

 private:
  /// Of several columns, a vector takes the one that has the parameter's name. The others may then hold anything.
  bool pick_named_column() {
    if (expected_.rank != 1) return false;
    const auto is_name = [&](std::string_view cell) { return lower_case(cell) == lower_case(expected_.name); };
    for (auto at = rows_.begin(); at != rows_.end() && is_heading(*at); ++at) {
      const Row header = *at;
      const std::size_t width = header.cells.size();
      const std::size_t column = std::ranges::find_if(header.cells, is_name) - header.cells.begin();
      const bool is_title = header.separator == ' ' && at + 1 != rows_.end() && at[1].cells.size() != width;
      if (width == 1 || column == width || is_title) continue;
      rows_.erase(rows_.begin(), at + 1);
      for (Row& row : rows_) {
        row = split(row.text, row.line, header.separator);
        if (row.cells.size() > width) {
          fail("{}, line {}: {} values under {} column names", origin_, row.line, row.cells.size(), width);
        }
        row.cells = {column < row.cells.size() ? row.cells[column] : ""};
      }
      return true;
    }
    return false;
  }

  void drop_headings() {
    auto first = std::ranges::find_if_not(rows_, is_heading);
    if (first != rows_.begin() && first != rows_.end() && first[-1].line + 1 == first->line && may_be_data(first[-1])) {
      --first;
    }
    if (first != rows_.begin()) names_ = first[-1].cells;
    rows_.erase(rows_.begin(), first);
  }

  /// Under a header, pandas' index and columns that hold only words label the rows.
  void drop_labels() {
    const auto is_as_wide = [&](const Row& row) { return row.cells.size() == names_.size(); };
    if (names_.size() < 2 || !std::ranges::all_of(rows_, is_as_wide)) return;
    for (auto column = std::ssize(names_); column-- > 0;) {
      const bool is_index = column == 0 && names_[0].empty();
      if (!is_index && !std::ranges::all_of(rows_, [&](const Row& row) { return is_word(row.cells[column]); }))
        continue;
      for (Row& row : rows_) row.cells.erase(row.cells.begin() + column);
    }
  }

  Number number(std::string_view cell, const Row& row) const {
    const std::size_t comma = cell.find(',');
    if (comma == npos) {
      // "1,024" splits into 1 and 024, which no list of numbers holds.
      if (row.separator == ',' && cell.size() == 3 && cell[0] == '0' && cell.find_first_not_of("0123456789") == npos) {
        fail("{}, line {}: is the comma before '{}' part of a number? Write 1024 or 1.024", origin_, row.line, cell);
      }
      return number_in(cell, origin_, row.line);
    }
    std::string pointed(cell);
    pointed[comma] = '.';
    const auto decimal = parse_number(pointed);
    const bool may_group_thousands = cell.size() - comma == 4 && trimmed(cell.substr(0, comma), "+-") != "0";
    const bool may_be_a_row = rows_.size() == 1 && expected_.rank > 1;
    if (!decimal || may_group_thousands || may_be_a_row) {
      fail(
          "{}, line {}: the comma in '{}' could separate values, thousands or decimals; use one separator between "
          "values, and a point for decimals",
          origin_, row.line, cell.substr(0, 40));
    }
    return *decimal;
  }

  Shape shape(std::int64_t count) const {
    const std::int64_t height = std::ssize(rows_), width = std::ssize(rows_[0].cells);
    const auto uneven = std::ranges::find_if(rows_, [&](const Row& row) { return std::ssize(row.cells) != width; });
    if (uneven != rows_.end()) {
      const auto is_long = [](const Row& row) { return row.cells.size() > 2; };
      const bool is_wrapped_list = names_.size() < 2 && std::all_of(rows_.begin(), rows_.end() - 1, is_long);
      if (expected_.rank == 1 && is_wrapped_list) return {count};
      fail("{}, line {}: {} values, where line {} has {}", origin_, uneven->line, uneven->cells.size(), rows_[0].line,
           width);
    }
    if (expected_.rank > 2)
      fail("{}: '{}' has {} axes, which takes nested brackets or a .npy file", origin_, expected_.name, expected_.rank);
    if (expected_.rank == 2) return {height, width};
    if (height > 1 && width > 1) {
      fail(
          "{} is a table of {} rows and {} columns, but '{}' is not indexed twice. If it is one list, put it in "
          "brackets; if one column is meant, head it '{}'; if the commas are decimal, use points",
          origin_, height, width, expected_.name, expected_.name);
    }
    return {count};
  }

  std::vector<Row> rows_;
  std::vector<std::string_view> names_;
  const Expected& expected_;
  std::string_view origin_;
};

}  // namespace

Numbers parse_table(std::string_view text, const Expected& expected, std::string_view origin) {
  return TableReader(text, expected, origin).read();
}

}  // namespace masklc
