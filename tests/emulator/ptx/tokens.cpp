#include "emulator/ptx/tokens.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>

namespace maskl::emulator {
namespace {

std::size_t word_length(std::string_view text) {
  std::size_t length = 0;
  while (length < text.size()) {
    const char c = text[length];
    if (std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || c == '.' || c == '%' || c == '$') {
      ++length;
    } else if (text.substr(length).starts_with("::")) {
      length += 2;
    } else {
      break;
    }
  }
  return length;
}

}  // namespace

std::vector<std::string_view> tokens_of(std::string_view text) {
  std::vector<std::string_view> tokens;
  while (!text.empty()) {
    std::size_t length = 1;
    if (text.starts_with("//")) {
      length = std::min(text.find('\n'), text.size());
    } else if (std::isspace(static_cast<unsigned char>(text[0])) == 0) {
      length = std::max<std::size_t>(word_length(text), 1);
      tokens.push_back(text.substr(0, length));
    }
    text.remove_prefix(length);
  }
  tokens.push_back(text);
  return tokens;
}

u64 value_of(std::string_view literal) {
  std::string_view digits = literal;
  if (digits.ends_with('U')) digits.remove_suffix(1);
  const bool is_hex =
      digits.size() > 2 && digits[0] == '0' && std::string_view("xXfFdD").find(digits[1]) != digits.npos;
  if (is_hex) digits.remove_prefix(2);
  u64 value = 0;
  const char* end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, value, is_hex ? 16 : 10);
  if (error != std::errc{} || stop != end) fault("the emulator cannot read '{}' as a number", literal);
  return value;
}

bool Cursor::is_at_number() const {
  return peek() == "-" || (!peek().empty() && std::isdigit(static_cast<unsigned char>(peek()[0])) != 0);
}

std::string_view Cursor::take() {
  if (token_->empty()) fault("the PTX ends too early");
  return *token_++;
}

bool Cursor::take_if(std::string_view token) {
  if (*token_ != token) return false;
  ++token_;
  return true;
}

void Cursor::expect(std::string_view token) {
  if (!take_if(token)) fault("expected '{}' in the PTX, not '{}'", token, peek());
}

u64 Cursor::take_number() { return take_if("-") ? -value_of(take()) : value_of(take()); }

void Cursor::skip_past(std::string_view token) {
  while (!take_if(token)) take();
}

void Cursor::skip_braces() {
  expect("{");
  while (!take_if("}")) {
    if (peek() == "{") {
      skip_braces();
    } else {
      take();
    }
  }
}

}  // namespace maskl::emulator
