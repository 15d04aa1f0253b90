// Numbers written as text: one, a list in brackets, or a table.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "array.hpp"

namespace masklc {

struct Number {
  enum class Spelling : std::uint8_t { boolean, integer, real };
  Spelling spelling = Spelling::integer;
  double real = 0;
  std::optional<std::int64_t> whole{};  ///< Also for 1.0.
};

/// Empty if the text is no number. An integer past 64 bits fails.
std::optional<Number> parse_number(std::string_view text);

/// In row-major order.
struct Numbers {
  Shape shape{};
  std::vector<Number> values{};
};

/// Which edges of a table are not values.
struct Labels {
  bool header = false;
  bool index = false;
};

/// What the program does with a value, which settles what text leaves open.
struct Expected {
  std::string name{};
  int rank = 0;
  bool is_float = false;
  std::optional<Labels> labels{};  ///< If the user has said.
};

/// JSON, Python, MATLAB or C lists, and what NumPy and PyTorch print. Empty if the text starts with no bracket.
std::optional<Numbers> parse_brackets(std::string_view text, std::string_view origin);

/// Lines of numbers between commas, semicolons, tabs or spaces, perhaps under a title and a header row.
Numbers parse_table(std::string_view text, const Expected& expected, std::string_view origin);

/// Lines of 0s and 1s, as `masklc eval` prints them. Empty for any other text.
std::optional<Numbers> parse_digits(std::string_view text, const Expected& expected, std::string_view origin);

/// Fails on a list inside something else, such as an assignment.
void refuse_wrappers(std::string_view text, std::string_view origin);

/// Any of those. Whole numbers become ints, unless they are written as floats and the program wants floats.
/// Floats are f64.
Array parse_array(std::string_view text, const Expected& expected, std::string_view origin);

std::string_view trimmed(std::string_view text, std::string_view unwanted = " \t\n");
/// Each is trimmed.
std::vector<std::string_view> lines_of(std::string_view text);
std::string lower_case(std::string_view text);
/// The number in a cell. Anything else fails with its line and its likely cause.
Number number_in(std::string_view cell, std::string_view origin, std::int64_t line);

}  // namespace masklc
