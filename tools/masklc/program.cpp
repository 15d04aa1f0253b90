#include "program.hpp"

#include <unistd.h>

#include <algorithm>
#include <cctype>

#include "failure.hpp"
#include "files.hpp"
#include "npy.hpp"
#include "numbers.hpp"

namespace masklc {
namespace {

using maskl::DType;

bool is_name_letter(char letter) { return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_'; }

/// The argument itself, or the text of @FILE, or standard input for "-".
std::string expression_from(const std::string& argument, const Options& options) {
  if (argument != "-" && !argument.starts_with('@')) return plain_text(argument, "the expression");
  const std::string path = argument == "-" ? argument : argument.substr(1);
  const std::string origin = path == "-" ? "standard input" : path;
  std::string text = plain_text(read_file(path), origin, options.encoding);
  if (trimmed(text).empty()) fail("{} is empty; to keep every pair, write true", origin);
  return text;
}

std::pair<std::string, std::string> name_and_value(const std::string& assignment, std::string_view flag) {
  const std::size_t equals = std::min(assignment.find('='), assignment.size());
  const std::string name(trimmed(std::string_view(assignment).substr(0, equals)));
  const std::string value(trimmed(std::string_view(assignment).substr(std::min(equals + 1, assignment.size()))));
  if (name.empty() || value.empty() || !std::ranges::all_of(name, is_name_letter)) {
    fail<UsageError>("{} takes NAME=VALUE, not '{}'", flag, assignment);
  }
  return {name, value};
}

maskl::Value scalar_of(const Number& number) {
  if (number.spelling == Number::Spelling::real) return number.real;
  if (number.spelling == Number::Spelling::boolean) return number.whole != 0;
  return *number.whole;
}

/// A list written out, or the name of a .npy or text file.
Array array_from(const std::string& value, Expected expected, const std::string& flag, const Options& options) {
  const bool is_list = value.find_first_of("[({") == 0 || parse_number(value.substr(0, value.find_first_of(",; ")));
  if (is_list && access(value.c_str(), F_OK) != 0) return parse_array(plain_text(value, flag), expected, flag);
  const std::string path = value.starts_with('@') ? value.substr(1) : value;
  const std::string bytes = read_file(path);
  if (is_npy(bytes) || path.ends_with(".npy")) return parse_npy(bytes, path);
  expected.labels = options.labels;
  return parse_array(plain_text(bytes, path, options.encoding), expected, path);
}

Array integers_from(const std::string& value, const std::string& flag, const Options& options) {
  Array array = array_from(value, {flag.substr(2), 1}, flag, options);
  if (array.dtype() != DType::i32 && array.dtype() != DType::i64) {
    fail("{} takes int32 or int64 values, not {}", flag, maskl::name_of(array.dtype()));
  }
  return array;
}

Expected expected_of(const maskl::Attention& attention, const std::string& name) {
  const auto type = type_by_use(attention, name);
  return type ? Expected{name, type->rank, is_float(type->dtype)} : Expected{name, 1};
}

maskl::Source source_of(const Options& options) {
  if (options.mask == "-" && options.score == "-") fail<UsageError>("only one expression can come from standard input");
  maskl::Source source{.mask = expression_from(options.mask, options),
                       .score = expression_from(options.score, options)};
  if (trimmed(source.mask).empty()) fail("the mask is empty; to keep every pair, write true");
  for (const std::string& assignment : options.constants) {
    const auto [name, value] = name_and_value(assignment, "--constant");
    const auto number = parse_number(value);
    if (!number) fail<UsageError>("--constant takes one number, not '{}'; --bind takes tensors", value);
    source.constants.push_back({name, scalar_of(*number)});
  }
  return source;
}

maskl::ParamType type_of(const Binding& binding) {
  if (const auto* array = std::get_if<Array>(&binding.value)) {
    const Shape& shape = array->shape();
    return {binding.name, array->dtype(), static_cast<int>(shape.size()), true,
            shape.empty() ? std::nullopt : std::optional(shape.back())};
  }
  const auto& held = std::get<maskl::Value>(binding.value).held;
  if (std::holds_alternative<bool>(held)) return {binding.name, DType::boolean};
  return {binding.name, std::holds_alternative<double>(held) ? DType::f32 : DType::i64};
}

}  // namespace

Program::Program(const Options& options) : attention(maskl::compile(source_of(options))) {
  for (const std::string& assignment : options.bindings) {
    const auto [name, value] = name_and_value(assignment, "--bind");
    if (find(name) != nullptr) fail<UsageError>("'{}' is bound twice", name);
    if (const auto number = parse_number(value)) {
      bindings.push_back({name, scalar_of(*number)});
    } else {
      bindings.push_back({name, array_from(value, expected_of(attention, name), "--bind " + name, options)});
    }
  }
}

const Binding* Program::find(std::string_view name) const {
  const auto found = std::ranges::find(bindings, name, &Binding::name);
  return found == bindings.end() ? nullptr : &*found;
}

std::vector<maskl::ParamType> Program::bound_types() const {
  std::vector<maskl::ParamType> types(bindings.size());
  std::ranges::transform(bindings, types.begin(), type_of);
  return types;
}

maskl::experimental::Description Program::describe() const {
  auto description = maskl::experimental::describe(attention, bound_types());
  std::string names;
  for (const maskl::Parameter& parameter : description.parameters) names += " " + parameter.type.name;
  for (const Binding& binding : bindings) {
    if (mentions(names, binding.name)) continue;
    fail("'{}' is bound, but neither the mask nor the score uses it; their parameters are:{}", binding.name,
         names.empty() ? " none" : names);
  }
  return description;
}

std::optional<maskl::ParamType> type_by_use(const maskl::Attention& attention, std::string_view name) {
  for (const maskl::Parameter& parameter : attention.parameters()) {
    if (parameter.type.name == name) return parameter.type;
  }
  return std::nullopt;
}

Offset parse_offset(const std::string& text, const std::string& flag, const Options& options) {
  if (text.empty()) return {};
  if (text == "end" && flag == "--q-offset") return maskl::align_end;
  if (const auto number = parse_number(text)) {
    if (!number->whole) fail<UsageError>("{} takes a whole number, not {}", flag, text);
    return *number->whole;
  }
  if (std::ranges::all_of(text, is_name_letter) && access(text.c_str(), F_OK) != 0) {
    fail<UsageError>("{} takes a number, a list or a file{}, not '{}'", flag, flag == "--q-offset" ? ", or end" : "",
                     text);
  }
  return integers_from(text, flag, options);
}

std::vector<std::int64_t> parse_lengths(const std::string& text, const std::string& flag, const Options& options) {
  if (text.empty()) return {};
  const Array list = integers_from(text, flag, options);
  if (list.shape().size() > 1 || list.elements() == 0) {
    fail("{} takes one length for each sequence, not the shape {}", flag, to_text(list.shape()));
  }
  std::vector<std::int64_t> lengths(list.elements());
  for (std::int64_t i = 0; i < list.elements(); ++i) {
    lengths[i] = list.integer(i);
    if (lengths[i] < 0 || lengths[i] > 1 << 30) fail("{} takes lengths from 0 to 2^30, not {}", flag, lengths[i]);
  }
  return lengths;
}

std::string renamed(std::string_view text, std::string_view name, std::string_view replacement) {
  std::string result;
  while (!text.empty()) {
    const std::size_t length = std::ranges::find_if_not(text, is_name_letter) - text.begin();
    const std::string_view token = text.substr(0, std::max<std::size_t>(length, 1));
    result += token == name ? replacement : token;
    text.remove_prefix(token.size());
  }
  return result;
}

bool mentions(std::string_view text, std::string_view name) { return renamed(text, name, "").size() != text.size(); }

}  // namespace masklc
