// Text that users of C and Python would read differently, or pasted from one of them, is refused with what to write.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "compiler/lang/lexer.hpp"
#include "compiler/lang/syntax.hpp"

namespace maskl::lang {

/// Checks an expression whose operands are in the tree.
void refuse_misreadings(const Tree& tree, const Expr& expr);

/// Whether an expression is `x ^ 2`.
bool looks_like_square(const Tree& tree, const Expr& expr);
[[noreturn]] void refuse_xor_as_power(const Tree& tree, const Expr& expr);

/// For `object.member`.
[[noreturn]] void refuse_member(const Tree& tree, const Expr& object, const Token& member);

/// For a token that the grammar does not allow here.
[[noreturn]] void refuse_token(const Text& text, std::span<const Token> tokens, std::size_t at,
                               std::string_view expected);

}  // namespace maskl::lang
