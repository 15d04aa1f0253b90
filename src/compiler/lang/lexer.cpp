#include "compiler/lang/lexer.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <string>
#include <utility>

#include "compiler/lang/limits.hpp"

namespace maskl::lang {
namespace {

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }
bool is_hex_digit(char letter) {
  return is_digit(letter) || (letter >= 'a' && letter <= 'f') || (letter >= 'A' && letter <= 'F');
}
bool is_word_letter(char letter) {
  return is_digit(letter) || letter == '_' || (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z');
}

/// Longer symbols come before their prefixes.
constexpr auto symbols = std::to_array<std::string_view>(
    {"**", "//", "<<", ">>", "<=", ">=", "==", "!=", "&&", "||", "+", "-", "*", "/", "%", "<",
     ">",  "=",  "!",  "~",  "&",  "|",  "^",  "?",  ":",  ";",  ",", ".", "(", ")", "[", "]"});

/// Spellings from other languages, and what to write for each.
constexpr auto foreign_symbols = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"===", "=="},
    {"!==", "!="},
    {"<>", "!="},
    {"=>", ">="},
    {"=<", "<="},
    {"/*", "# comment"},
    {"\u2265", ">="},
    {"\u2264", "<="},
    {"\u2260", "!="},
    {"\u2212", "-"},
});

class Lexer {
 public:
  explicit Lexer(const Text& text) : text_(text) {}

  Token next() {
    skip_space();
    begin_ = at_;
    if (at_ == text_.source.size()) return token(Token::Kind::End);
    if (is_digit(peek()) || (peek() == '.' && is_digit(peek(1)))) return number();
    if (!is_word_letter(peek())) return symbol();
    while (is_word_letter(peek())) ++at_;
    if (at_ - begin_ > max_name_bytes) {
      text_.fail(ErrorCode::limit, extent(), "this name is longer than the limit of {} letters", max_name_bytes);
    }
    return token(is_keyword(text_.view(extent())) ? Token::Kind::Symbol : Token::Kind::Name);
  }

 private:
  char peek(std::size_t ahead = 0) const {
    return at_ + ahead < text_.source.size() ? text_.source[at_ + ahead] : '\0';
  }
  Extent extent() const { return {begin_, at_}; }
  Token token(Token::Kind kind) const { return {kind, extent(), text_.view(extent())}; }

  bool accept(std::string_view letters) {
    if (letters.find(peek()) == std::string_view::npos) return false;
    ++at_;
    return true;
  }

  void skip_space() {
    while (true) {
      if (peek() == '#') at_ = std::min(text_.source.find('\n', at_), text_.source.size());
      if (!accept(" \t\r\n\f\v")) return;
    }
  }

  /// A run of digits, without the single underscores between them.
  std::string digits(bool (*is_valid)(char)) {
    std::string run;
    while (is_valid(peek())) {
      run += text_.source[at_++];
      if (peek() == '_' && is_valid(peek(1))) ++at_;
    }
    return run;
  }

  Token number() {
    if (peek() == '0' && (peek(1) == 'x' || peek(1) == 'X') && is_hex_digit(peek(2))) {
      at_ += 2;
      return integer(digits(is_hex_digit), 16);
    }
    std::string plain = digits(is_digit);
    const std::size_t whole_digits = plain.size();
    if (accept(".")) plain += "." + digits(is_digit);
    const std::size_t sign = peek(1) == '+' || peek(1) == '-' ? 1 : 0;
    if (is_digit(peek(1 + sign)) && accept("eE")) {
      plain += peek() == '-' ? "e-" : "e";
      at_ += sign;
      plain += digits(is_digit);
    }
    return plain.size() == whole_digits ? integer(plain, 10) : real(plain);
  }

  void refuse_suffix() {
    const Extent number = extent();
    while (is_word_letter(peek())) ++at_;
    if (at_ == number.end) return;
    const std::string_view suffix = text_.view({number.end, at_});
    if (suffix.find_first_not_of("uUlL") == std::string_view::npos) {
      text_.fail(ErrorCode::syntax, extent(), "a number takes no '{}' suffix; write `{}`", suffix, text_.quote(number));
    }
    text_.fail(ErrorCode::syntax, extent(), "'{}' is not a number; numbers look like 12, 1_024, 0xff, .5, 1e-3 or 0.5f",
               text_.quote(extent()));
  }

  Token integer(const std::string& plain, int base) {
    refuse_suffix();
    Token result = token(Token::Kind::Int);
    if (std::from_chars(plain.data(), plain.data() + plain.size(), result.integer, base).ec != std::errc()) {
      text_.fail(ErrorCode::syntax, extent(), "this int does not fit 64 bits; for a float, add `.0`");
    }
    if (base == 10 && plain.size() > 1 && plain.front() == '0') {
      text_.fail(ErrorCode::syntax, extent(), "C reads a leading 0 as octal; write `{}`, or use hexadecimal",
                 result.integer);
    }
    return result;
  }

  Token real(const std::string& plain) {
    accept("fF");
    refuse_suffix();
    Token result = token(Token::Kind::Float);
    if (std::from_chars(plain.data(), plain.data() + plain.size(), result.real).ec != std::errc()) {
      text_.fail(ErrorCode::syntax, extent(),
                 "this number is outside the range of a 64-bit float; write `inf` or `0.0`");
    }
    return result;
  }

  Token symbol() {
    const std::string_view rest = std::string_view(text_.source).substr(at_);
    for (const auto& [foreign, native] : foreign_symbols) {
      if (!rest.starts_with(foreign)) continue;
      text_.fail(ErrorCode::syntax, {at_, at_ + foreign.size()}, "'{}' is not MaskL; write `{}`", foreign, native);
    }
    for (const std::string_view known : symbols) {
      if (!rest.starts_with(known)) continue;
      at_ += known.size();
      return token(Token::Kind::Symbol);
    }
    const char letter = rest.front();
    if (letter == '"' || letter == '\'') {
      const std::size_t close = rest.find(letter, 1);
      text_.fail(ErrorCode::syntax, {at_, at_ + (close == std::string_view::npos ? 0 : close) + 1},
                 "MaskL has no strings; for float(\"-inf\") write `-inf`");
    }
    if (letter < ' ' || letter > '~') {
      text_.fail(ErrorCode::syntax, {at_, at_ + 1}, "unexpected byte {:#04x}; outside comments, MaskL is plain ASCII",
                 static_cast<unsigned char>(letter));
    }
    text_.fail(ErrorCode::syntax, {at_, at_ + 1}, "unexpected character '{}'", letter);
  }

  const Text& text_;
  std::size_t begin_ = 0;
  std::size_t at_ = 0;
};

}  // namespace

bool is_keyword(std::string_view word) {
  static constexpr auto keywords =
      std::to_array<std::string_view>({"let", "def", "if", "else", "and", "or", "not", "in", "return"});
  return std::ranges::find(keywords, word) != keywords.end();
}

std::vector<Token> tokenize(const Text& text) {
  Lexer lexer(text);
  std::vector<Token> tokens{lexer.next()};
  while (tokens.back().kind != Token::Kind::End) tokens.push_back(lexer.next());
  return tokens;
}

}  // namespace maskl::lang
