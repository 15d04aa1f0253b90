// Tables of numbers, as spreadsheets, pandas and numpy.savetxt write them, or as people type them.
#include <algorithm>
#include <array>

#include "failure.hpp"
#include "numbers.hpp"

namespace masklc {
namespace {

constexpr std::size_t npos = std::string_view::npos;

struct Row {
  std::int64_t line = 0;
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

/// Empty cells at the end of the line are dropped.
Row split(std::string_view line, std::int64_t number) {
  Row row{number, separator_of(line)};
  if (row.separator != '\t') line = trimmed(line);
  bool quoted = false;
  for (std::size_t begin = 0, at = 0; at <= line.size(); ++at) {
    quoted ^= at < line.size() && line[at] == '"';
    if (at < line.size() && (quoted || line[at] != row.separator)) continue;
    if (row.separator != ' ' || at > begin) row.cells.push_back(trimmed(line.substr(begin, at - begin), " \t\"'"));
    begin = at + 1;
  }
  while (!row.cells.empty() && row.cells.back().empty()) row.cells.pop_back();
  return row;
}

std::vector<Row> rows_of(std::string_view text) {
  std::vector<Row> rows;
  for (std::int64_t number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    // A spreadsheet's #N/A or #REF! is a bad value, where any other # starts a comment.
    const bool is_error_value = line.find("#N/A") != npos || (line.find('#') != npos && line.ends_with('!') &&
                                                              line.find(' ', line.find('#')) == npos);
    Row row = split(is_error_value ? line : line.substr(0, line.find('#')), number);
    if (!row.cells.empty()) rows.push_back(std::move(row));
  }
  return rows;
}

bool is_word(std::string_view cell) {
  constexpr std::array<std::string_view, 5> gaps{"na", "n/a", "null", "none", "#n/a"};
  return !cell.empty() && std::string_view("0123456789+-.#").find(cell[0]) == npos && !parse_number(cell) &&
         std::ranges::count(gaps, lower_case(cell)) == 0;
}

/// A title or the names of columns. pandas leaves the name of its index empty, and numbers unnamed columns from 0.
bool is_heading(const Row& row) {
  if (2 * std::ranges::count_if(row.cells, is_word) >= std::ssize(row.cells)) return true;
  for (std::size_t column = 0; column < row.cells.size(); ++column) {
    if (row.cells[column] != (column == 0 ? "" : std::to_string(column - 1))) return false;
  }
  return true;
}

class TableReader {
 public:
  TableReader(std::string_view text, const Expected& expected, std::string_view origin)
      : rows_(rows_of(text)), expected_(expected), origin_(origin) {
    const auto first = std::ranges::find_if_not(rows_, is_heading);
    if (first != rows_.begin()) names_ = std::prev(first)->cells;
    if (!pick_named_column(first == rows_.end())) rows_.erase(rows_.begin(), first);
    if (rows_.empty()) fail("{} holds no numbers", origin_);
    if (!names_.empty() && names_[0].empty()) drop_index();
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
  bool pick_named_column(bool all_headings) {
    if (expected_.rank != 1) return false;
    const auto is_name = [&](std::string_view cell) { return lower_case(cell) == lower_case(expected_.name); };
    for (auto header = rows_.begin(); header != rows_.end() && (all_headings || is_heading(*header)); ++header) {
      const std::size_t column = std::ranges::find_if(header->cells, is_name) - header->cells.begin();
      const bool is_title = header->separator == ' ' && std::next(header) != rows_.end() &&
                            std::next(header)->cells.size() != header->cells.size();
      if (header->cells.size() == 1 || column == header->cells.size() || is_title) continue;
      const std::size_t width = header->cells.size();
      rows_.erase(rows_.begin(), std::next(header));
      for (Row& row : rows_) {
        if (row.cells.size() > width) {
          fail("{}, line {}: {} values under {} column names", origin_, row.line, row.cells.size(), width);
        }
        row.cells = {column < row.cells.size() ? row.cells[column] : ""};
      }
      names_.clear();
      return true;
    }
    return false;
  }

  void drop_index() {
    for (Row& row : rows_) row.cells.erase(row.cells.begin());
    names_.erase(names_.begin());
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
