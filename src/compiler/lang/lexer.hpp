#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "compiler/lang/diagnostics.hpp"

namespace maskl::lang {

struct Token {
  /// A Symbol is punctuation or a keyword.
  enum class Kind : std::uint8_t { Name, Int, Float, Symbol, End };
  Kind kind;
  Extent extent;
  std::string_view spelling;
  std::uint64_t integer = 0;
  double real = 0;

  bool is(std::string_view symbol) const { return kind == Kind::Symbol && spelling == symbol; }
};

bool is_keyword(std::string_view word);

/// The last token is End. The tokens view the text.
std::vector<Token> tokenize(const Text& text);

}  // namespace maskl::lang
