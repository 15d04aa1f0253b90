#include "compiler/lang/misreadings.hpp"

#include <algorithm>
#include <array>
#include <string>

#include "compiler/lang/scope.hpp"

namespace maskl::lang {
namespace {

using Kind = Expr::Kind;

bool is_bare_arithmetic(const Expr& expr) {
  return !expr.parenthesised && (expr.kind == Kind::Minus || expr.is_between(Kind::Add, Kind::Pow));
}

bool is_decimal(const Tree& tree, const Expr& expr) {
  return expr.kind == Kind::Int && tree.text.view(expr.symbol).find_first_of("xX") == std::string_view::npos;
}

/// The operand that directly follows a '^', since arithmetic binds tighter than it.
const Expr& would_be_exponent(const Tree& tree, const Expr& expr) {
  const Expr* first = &tree.operand(expr, 1);
  while (is_bare_arithmetic(*first)) first = &tree.operand(*first, 0);
  return *first;
}

void check_xor(const Tree& tree, const Expr& expr) {
  const Expr& left = tree.operand(expr, 0);
  const Expr& exponent = would_be_exponent(tree, expr);
  if (!is_decimal(tree, exponent) || exponent.integer < 2) return;
  const bool squares_a_sum = left.is_between(Kind::Add, Kind::Sub) && exponent.integer == 2;
  if (squares_a_sum || is_bare_arithmetic(left) || is_bare_arithmetic(tree.operand(expr, 1))) {
    refuse_xor_as_power(tree, expr);
  }
}

void check_chain(const Tree& tree, const Expr& expr) {
  const auto all_between = [&](Relation first, Relation last) {
    return std::ranges::all_of(expr.relations, [&](Relation each) { return each >= first && each <= last; });
  };
  if (expr.relations.size() < 2 || all_between(Relation::Less, Relation::LessEqual) ||
      all_between(Relation::Greater, Relation::GreaterEqual) || all_between(Relation::Equal, Relation::Equal)) {
    return;
  }
  const auto pair = [&](std::size_t i) {
    return tree.text.quote({tree.operand(expr, i).extent.begin, tree.operand(expr, i + 1).extent.end});
  };
  tree.text.fail(ErrorCode::syntax, expr.extent,
                 "a chain of comparisons must be all < and <=, all > and >=, or all ==; write `{} && {}`, or put "
                 "parentheses around a comparison to compare its result",
                 pair(0), pair(1));
}

void check_comparison(const Tree& tree, const Expr& expr) {
  for (const std::size_t index : expr.operands) {
    const Expr& operand = tree.exprs[index];
    if (operand.parenthesised || !operand.is_between(Kind::BitOr, Kind::BitAnd)) continue;
    const char* logical = operand.kind == Kind::BitAnd ? ", or `&&`" : (operand.kind == Kind::BitOr ? ", or `||`" : "");
    tree.text.fail(ErrorCode::syntax, operand.symbol,
                   "C and Python group '{0}' and a comparison differently, so this needs parentheses; to join "
                   "conditions write `(a < b) {0} (c < d)`{1}; to compare bits write `({2})`{3}",
                   tree.text.view(operand.symbol), logical, tree.quote(operand),
                   looks_like_square(tree, operand) ? "; for a power write `**`" : "");
  }
  const Expr& left = tree.operand(expr, 0);
  if (left.kind == Kind::Not && !left.parenthesised) {
    tree.text.fail(ErrorCode::syntax, left.extent,
                   "'!' would apply before the comparison; write `!({})` to negate the comparison, or `({}) {}`",
                   tree.text.quote({left.symbol.end, expr.extent.end}), tree.quote(left),
                   tree.text.quote({expr.symbol.begin, expr.extent.end}));
  }
  check_chain(tree, expr);
}

void check_divisor(const Tree& tree, const Expr& expr) {
  const Expr* divisor = &tree.operand(expr, 1);
  while (divisor->is_between(Kind::Plus, Kind::Minus)) divisor = &tree.operand(*divisor, 0);
  if (divisor->kind != Kind::Int || divisor->integer != 0) return;
  tree.text.fail(ErrorCode::type, tree.operand(expr, 1).extent, "the divisor of '{}' is zero",
                 tree.text.view(expr.symbol));
}

bool follows_slashes_on_its_line(const Text& text, std::span<const Token> tokens, std::size_t at) {
  const std::size_t line_begin = text.view({0, tokens[at].extent.begin}).rfind('\n') + 1;
  return std::ranges::any_of(tokens.first(at + 1),
                             [&](const Token& token) { return token.is("//") && token.extent.begin >= line_begin; });
}

std::string advice_for(const Text& text, std::span<const Token> tokens, std::size_t at) {
  const Token& token = tokens[at];
  const Token& previous = tokens[at == 0 ? 0 : at - 1];
  const bool second_of_statement = at == 1 || (at > 1 && tokens[at - 2].is(";"));
  if (token.is("return")) return "; a program is one expression, so leave out `return`";
  if (previous.spelling == "lambda") return "; leave out `lambda ...:`, since b, h, q and kv are always defined";
  if (token.is("=") && second_of_statement && previous.kind == Token::Kind::Name) {
    return fmt::format("; write `==` to compare, or `let {} = ...;` to name a value", text.quote(previous.extent));
  }
  if (token.is("=")) return "; write `==` to compare";
  if (token.is(":") && (previous.is("[") || previous.is(","))) return "; there are no slices, so give each index";
  if (token.is("not")) return "; here `not` needs parentheses, as in `(not x)`";
  if (token.is("let") || token.is("def")) return "; definitions come first, and each ends with `;`";
  if (follows_slashes_on_its_line(text, tokens, at)) return "; `//` divides, and a comment starts with `#`";
  return "";
}

}  // namespace

void refuse_misreadings(const Tree& tree, const Expr& expr) {
  if (expr.kind == Kind::BitXor) check_xor(tree, expr);
  if (expr.is_between(Kind::FloorDiv, Kind::Mod)) check_divisor(tree, expr);
  if (expr.is_between(Kind::Compare, Kind::NotIn)) check_comparison(tree, expr);
}

bool looks_like_square(const Tree& tree, const Expr& expr) {
  return expr.kind == Kind::BitXor && is_decimal(tree, tree.operand(expr, 1)) && tree.operand(expr, 1).integer == 2;
}

void refuse_xor_as_power(const Tree& tree, const Expr& expr) {
  tree.text.fail(ErrorCode::syntax, expr.symbol,
                 "'^' is exclusive or; for a power write `** {0}`, and for exclusive or `^ {0:#x}`",
                 would_be_exponent(tree, expr).integer);
}

void refuse_member(const Tree& tree, const Expr& object, const Token& member) {
  static constexpr auto modules =
      std::to_array<std::string_view>({"torch", "math", "np", "numpy", "jnp", "jax", "tl", "F", "std"});
  const Extent extent{object.extent.begin, member.extent.end};
  const std::string name = tree.text.quote(member.extent);
  const std::string_view native = native_function_name(name);
  if (std::ranges::find(modules, tree.text.view(object.extent)) != modules.end()) {
    tree.text.fail(ErrorCode::syntax, extent, "MaskL has no modules; write `{}{}`", native,
                   name == "inf" ? "" : "(...)");
  }
  std::string argument = tree.quote(object);
  if (!object.parenthesised) argument = "(" + argument + ")";
  tree.text.fail(ErrorCode::syntax, extent, "MaskL has no methods or attributes; call a function, as in `{}{}`", native,
                 argument);
}

void refuse_token(const Text& text, std::span<const Token> tokens, std::size_t at, std::string_view expected) {
  const Token& token = tokens[at];
  const bool ended = token.kind == Token::Kind::End;
  // The end is shown just after the last token, not after the comments and blank lines that follow it.
  const Extent extent = ended && at > 0 ? Extent{tokens[at - 1].extent.end, tokens[at - 1].extent.end} : token.extent;
  text.fail(ErrorCode::syntax, extent, "expected {}, but found {}{}", expected,
            ended ? fmt::format("the end of the {}", text.role()) : "'" + text.quote(token.extent) + "'",
            advice_for(text, tokens, at));
}

}  // namespace maskl::lang
