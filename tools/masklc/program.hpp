// The mask, the score and their bindings, read from the command line and the files that it names.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "array.hpp"
#include "options.hpp"

namespace masklc {

struct Binding {
  std::string name;
  std::variant<maskl::Value, Array> value;
};

struct Program {
  explicit Program(const Options& options);

  /// For the types that are bound. Fails on a binding that the program does not use.
  maskl::experimental::Description describe() const;
  std::vector<maskl::ParamType> bound_types() const;
  const Binding* find(std::string_view name) const;

  maskl::Attention attention;
  std::vector<Binding> bindings;
};

/// Empty if the program has no such parameter.
std::optional<maskl::ParamType> type_by_use(const maskl::Attention& attention, std::string_view name);

/// Not given, a number, "end", or one number for each sequence.
using Offset = std::variant<std::monostate, std::int64_t, maskl::AlignEnd, Array>;
Offset parse_offset(const std::string& text, const std::string& flag, const Options& options);

/// A list or a file, with one length for each sequence. Empty if the text is.
std::vector<std::int64_t> parse_lengths(const std::string& text, const std::string& flag, const Options& options);

/// MaskL text with each use of one name changed to another.
std::string renamed(std::string_view text, std::string_view name, std::string_view replacement);
bool mentions(std::string_view text, std::string_view name);

}  // namespace masklc
