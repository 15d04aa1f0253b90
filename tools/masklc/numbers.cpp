#include "numbers.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <utility>

#include "failure.hpp"

namespace masklc {
namespace {

using maskl::DType;
using Spelling = Number::Spelling;

template <class T, class... Base>
std::errc parse_all(std::string_view text, T& value, Base... base) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base...);
  return end == text.data() + text.size() ? error : std::errc::invalid_argument;
}

DType dtype_for(const std::vector<Number>& values, bool wants_floats) {
  bool all_bool = !values.empty(), all_whole = true, any_real = false, narrow = true;
  for (const Number& value : values) {
    all_bool &= value.spelling == Spelling::boolean;
    any_real |= value.spelling == Spelling::real;
    all_whole &= value.whole.has_value();
    narrow &= std::in_range<std::int32_t>(value.whole.value_or(0));
  }
  if (all_bool) return DType::boolean;
  if (!all_whole || (any_real && wants_floats)) return DType::f64;
  return narrow ? DType::i32 : DType::i64;
}

Array array_of(const Numbers& numbers, bool wants_floats) {
  Array array(dtype_for(numbers.values, wants_floats), numbers.shape);
  std::int64_t index = 0;
  for (const Number& value : numbers.values) {
    switch (array.dtype()) {
      case DType::boolean: array.data<bool>()[index] = value.whole != 0; break;
      case DType::i32: array.data<std::int32_t>()[index] = static_cast<std::int32_t>(*value.whole); break;
      case DType::i64: array.data<std::int64_t>()[index] = *value.whole; break;
      default: array.data<double>()[index] = value.real;
    }
    ++index;
  }
  return array;
}

}  // namespace

std::string_view trimmed(std::string_view text, std::string_view unwanted) {
  text.remove_prefix(std::min(text.find_first_not_of(unwanted), text.size()));
  return text.substr(0, text.find_last_not_of(unwanted) + 1);
}

std::vector<std::string_view> lines_of(std::string_view text) {
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    const std::size_t length = std::min(text.find('\n'), text.size());
    lines.push_back(trimmed(text.substr(0, length)));
    text.remove_prefix(std::min(length + 1, text.size()));
  }
  return lines;
}

std::string lower_case(std::string_view text) {
  std::string lowered(text);
  for (char& letter : lowered) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return lowered;
}

std::optional<Number> parse_number(std::string_view text) {
  std::string word = lower_case(text.starts_with('+') ? text.substr(1) : text);
  if (word == "true") return Number{Spelling::boolean, 1, 1};
  if (word == "false") return Number{Spelling::boolean, 0, 0};
  if (word.find_first_of("0123456789") <= 1 && !word.starts_with('_')) std::erase(word, '_');

  std::int64_t whole = 0;
  const std::errc error = word.starts_with("0x") ? parse_all(word.substr(2), whole, 16) : parse_all(word, whole);
  if (error == std::errc{}) return Number{Spelling::integer, static_cast<double>(whole), whole};
  if (error == std::errc::result_out_of_range) fail("{} does not fit a 64-bit int", text);

  Number number{Spelling::real};
  if (parse_all(word, number.real) != std::errc{}) return std::nullopt;
  if (number.real == std::trunc(number.real) && std::fabs(number.real) <= 0x1p53) {
    number.whole = static_cast<std::int64_t>(number.real);
  }
  return number;
}

Number number_in(std::string_view cell, std::string_view origin, std::int64_t line) {
  if (const auto number = parse_number(cell)) return *number;
  if (cell.empty()) fail("{}, line {}: a value is missing", origin, line);
  if (cell == "...") fail("{}, line {}: '...' hides values that were not printed; use numpy.save", origin, line);
  fail("{}, line {}: '{}' is not a number", origin, line, cell.substr(0, 40));
}

Array parse_array(std::string_view text, const Expected& expected, std::string_view origin) {
  refuse_wrappers(text, origin);
  std::optional<Numbers> numbers = parse_brackets(text, origin);
  if (!numbers) numbers = parse_digits(text, expected, origin);
  if (!numbers) numbers = parse_table(text, expected, origin);
  if (expected.rank == 0 && numbers->values.size() == 1) numbers->shape.clear();
  return array_of(*numbers, expected.is_float);
}

}  // namespace masklc
