// Tables of numbers, as spreadsheets, pandas and numpy.savetxt write them, or as people type them.
#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "failure.hpp"
#include "numbers.hpp"
#include "rows.hpp"

namespace masklc {
namespace {

constexpr std::size_t npos = std::string_view::npos;

bool is_word(std::string_view cell) {
  constexpr std::array<std::string_view, 4> gaps{"na", "n/a", "null", "none"};
  return !cell.empty() && std::strchr("0123456789+-.#([$~<>?", cell[0]) == nullptr && !parse_number(cell) &&
         std::ranges::count(gaps, lower_case(cell)) == 0;
}

/// Whether the cells count up from 0, as pandas numbers things, or from 1, as R and people do.
bool are_counted(std::span<const std::string_view> cells) {
  if (cells.empty()) return false;
  std::size_t expected = cells[0] == "0" ? 0 : 1;
  return std::ranges::all_of(cells, [&](std::string_view cell) { return cell == std::to_string(expected++); });
}

/// Numbered columns beside an index, whose name is empty or a word.
bool is_numbered_header(const Row& row) {
  const bool is_corner = row.cells[0].empty() || (row.separator != ' ' && is_word(row.cells[0]));
  if (row.cells.size() == 1) return row.cells[0].empty();
  const auto numbers = std::span(row.cells).subspan(1);
  return is_corner && are_counted(numbers) && (row.cells[0].empty() || numbers[0] == "0");
}

bool is_quoted(const Row& row) { return trimmed(row.text).starts_with('"'); }

bool is_bool(std::string_view cell) { return lower_case(cell) == "true" || lower_case(cell) == "false"; }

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
    name_the_index();
    if (pick_named_column()) {
      require_rows();
      return;
    }
    drop_headings();
    drop_numbered_header();
    require_rows();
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

  /// R's write.table and a printed DataFrame give the column of row labels no name at all.
  void name_the_index() {
    if (expected_.labels || rows_.size() < 2) return;
    const std::size_t width = rows_.back().cells.size();
    const auto header =
        std::find_if(rows_.rbegin(), rows_.rend(), [&](const Row& row) { return row.cells.size() != width; });
    if (header == rows_.rend() || header->cells.size() + 1 != width) return;
    const Row& below = *header.base();
    const bool is_aligned =
        header->text.starts_with(' ') && header->text.size() == below.text.size() && !below.text.starts_with(' ');
    const bool is_labelled = is_aligned || (is_quoted(*header) && is_quoted(below)) || is_word(below.cells[0]);
    if (is_labelled && (is_heading(*header) || are_counted(header->cells)))
      header->cells.insert(header->cells.begin(), "");
  }

  /// A first row of 0, 1, 2 is what pandas writes above unnamed columns, and may as well be values.
  void drop_numbered_header() {
    if (!names_.empty() || rows_.size() < 2) return;
    const Row& first = rows_[0];
    const auto rest_is = [&](auto is_kind) {
      return std::all_of(rows_.begin() + 1, rows_.end(),
                         [&](const Row& row) { return std::ranges::all_of(row.cells, is_kind); });
    };
    const bool is_counted = are_counted(first.cells) && first.cells.size() == rows_[1].cells.size();
    const bool differs = rest_is(is_bool) || (is_quoted(first) && !is_quoted(rows_[1]));
    if (expected_.labels ? expected_.labels->header : is_counted && differs) {
      names_ = first.cells;
      rows_.erase(rows_.begin());
      return;
    }
    if (expected_.labels || !is_counted || expected_.rank != 2 || first.cells.size() < 2) return;
    const auto is_flag_or_decimal = [](std::string_view cell) {
      return cell == "0" || cell == "1" || cell.find('.') != npos;
    };
    if (first.cells[0] == "1" && !rest_is(is_flag_or_decimal)) return;
    fail(
        "{}, line {}: this row counts from {}, so it may number the columns; say whether it does with --labels header "
        "or --labels none",
        origin_, first.line, first.cells[0]);
  }

  /// Under a header, pandas' index and columns that hold only words label the rows.
  void drop_labels() {
    const auto is_as_wide = [&](const Row& row) { return row.cells.size() == names_.size(); };
    const bool has_names = names_.size() >= 2 && std::ranges::all_of(rows_, is_as_wide);
    for (auto column = std::ssize(names_); has_names && column-- > 1;) {
      if (holds_words(column)) drop_column(column);
    }
    const bool is_index = has_names && (names_[0].empty() || names_[0] == "Unnamed: 0" || holds_words(0) ||
                                        is_numbered_header({.separator = rows_[0].separator, .cells = names_}));
    if (expected_.labels ? expected_.labels->index : is_index) return drop_column(0);

    std::vector<std::string_view> first_column(rows_.size());
    std::ranges::transform(rows_, first_column.begin(), [](const Row& row) { return row.cells[0]; });
    const std::size_t fewest_telling_rows = names_.empty() ? 3 : 2;
    if (expected_.labels || expected_.rank != 2 || rows_[0].cells.size() < 2 || rows_.size() < fewest_telling_rows ||
        !are_counted(first_column)) {
      return;
    }
    fail(
        "{}, line {}: the first column counts from {}, so it may number the rows; say whether it does with --labels "
        "index or --labels none",
        origin_, rows_[0].line, first_column[0]);
  }

  bool holds_words(std::ptrdiff_t column) const {
    return std::ranges::all_of(rows_, [&](const Row& row) { return is_word(row.cells[column]); });
  }

  void drop_column(std::ptrdiff_t column) {
    for (Row& row : rows_) row.cells.erase(row.cells.begin() + column);
  }

  void require_rows() const {
    if (rows_.empty()) fail("{} holds no numbers", origin_);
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
