// PTX as words and punctuation.
#pragma once

#include <string_view>
#include <vector>

#include "emulator/machine/base.hpp"

namespace maskl::emulator {

/// Ends with an empty token.
std::vector<std::string_view> tokens_of(std::string_view text);

/// The bits of an integer, or of a float in PTX's hexadecimal form.
u64 value_of(std::string_view literal);

class Cursor {
 public:
  explicit Cursor(const std::string_view* token = nullptr) : token_(token) {}

  std::string_view peek() const { return *token_; }
  bool is_at_label() const { return !token_->empty() && token_[1] == ":"; }
  bool is_at_number() const;
  std::string_view take();
  bool take_if(std::string_view token);
  void expect(std::string_view token);
  /// With its sign.
  u64 take_number();
  void skip_past(std::string_view token);
  /// From an opening brace to just after its partner.
  void skip_braces();

 private:
  const std::string_view* token_;
};

}  // namespace maskl::emulator
