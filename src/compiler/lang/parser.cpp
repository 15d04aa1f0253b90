// Parses grammar/maskl.ebnf. Only nesting recurses, and the limit on it bounds the stack.
#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "compiler/lang/lexer.hpp"
#include "compiler/lang/limits.hpp"
#include "compiler/lang/misreadings.hpp"
#include "compiler/lang/scope.hpp"
#include "compiler/lang/syntax.hpp"
#include "core/embedded.hpp"
#include "core/fail.hpp"

namespace maskl::lang {
namespace {

using Kind = Expr::Kind;

/// Loosest first.
enum class Level : std::uint8_t { Or, And, Not, Comparison, BitOr, BitXor, BitAnd, Shift, Sum, Product, Unary };

struct Operator {
  std::string_view symbol;
  Kind kind;
  Level level;
  Relation relation{};
};

constexpr auto prefix_operators = std::to_array<Operator>({
    {"not", Kind::Not, Level::Not},
    {"!", Kind::Not, Level::Unary},
    {"-", Kind::Minus, Level::Unary},
    {"+", Kind::Plus, Level::Unary},
    {"~", Kind::Invert, Level::Unary},
});

constexpr auto infix_operators = std::to_array<Operator>({
    {"||", Kind::Or, Level::Or},
    {"or", Kind::Or, Level::Or},
    {"&&", Kind::And, Level::And},
    {"and", Kind::And, Level::And},
    {"<", Kind::Compare, Level::Comparison, Relation::Less},
    {"<=", Kind::Compare, Level::Comparison, Relation::LessEqual},
    {">", Kind::Compare, Level::Comparison, Relation::Greater},
    {">=", Kind::Compare, Level::Comparison, Relation::GreaterEqual},
    {"==", Kind::Compare, Level::Comparison, Relation::Equal},
    {"!=", Kind::Compare, Level::Comparison, Relation::NotEqual},
    {"in", Kind::In, Level::Comparison},
    {"not", Kind::NotIn, Level::Comparison},
    {"|", Kind::BitOr, Level::BitOr},
    {"^", Kind::BitXor, Level::BitXor},
    {"&", Kind::BitAnd, Level::BitAnd},
    {"<<", Kind::Shl, Level::Shift},
    {">>", Kind::Shr, Level::Shift},
    {"+", Kind::Add, Level::Sum},
    {"-", Kind::Sub, Level::Sum},
    {"*", Kind::Mul, Level::Product},
    {"/", Kind::Div, Level::Product},
    {"//", Kind::FloorDiv, Level::Product},
    {"%", Kind::Mod, Level::Product},
});

Level tighter(Level level) { return static_cast<Level>(static_cast<int>(level) + 1); }

class Parser {
 public:
  Parser(Tree& tree, const Tree* outer) : tree_(tree), scope_(tree, outer), tokens_(tokenize(tree.text)) {}

  void definitions() {
    while (peek().is("let") || peek().is("def")) definition();
  }

  void result() {
    tree_.result = body();
    const bool closed = accept(";");
    if (peek().kind != Token::Kind::End) refuse(closed ? "nothing after the program's one expression" : "an operator");
  }

 private:
  /// An index into the tree's expressions.
  using Ref = std::size_t;

  /// One more level of nesting, for as long as it lives.
  class Nested {
   public:
    Nested(Parser& parser, const Token& opener) : depth_(parser.depth_) {
      if (++depth_ <= max_nesting) return;
      parser.tree_.text.fail(ErrorCode::limit, opener.extent,
                             "nesting is deeper than the limit of {}; name inner parts with `let`", max_nesting);
    }
    Nested(const Nested&) = delete;
    Nested& operator=(const Nested&) = delete;
    ~Nested() { --depth_; }

   private:
    int& depth_;
  };

  const Token& peek() const { return tokens_[at_]; }
  const Token& take() { return tokens_[at_++]; }
  [[noreturn]] void refuse(std::string_view expected) const { refuse_token(tree_.text, tokens_, at_, expected); }

  bool accept(std::string_view symbol) {
    if (!peek().is(symbol)) return false;
    ++at_;
    return true;
  }

  void expect(std::string_view symbol, std::string_view expected) {
    if (!accept(symbol)) refuse(expected);
  }

  const Token& name() {
    if (peek().kind != Token::Kind::Name) refuse("a name");
    return take();
  }

  const Operator* peek_operator(std::span<const Operator> table, Level loosest) const {
    const auto found = std::ranges::find(table, peek().spelling, &Operator::symbol);
    return found != table.end() && found->level >= loosest ? &*found : nullptr;
  }

  /// Adds an expression that holds `symbol` and ends with the last token taken. Inlining it would swell the
  /// frames that nesting repeats.
  [[gnu::noinline]] Ref add(Kind kind, const Token& symbol, std::span<const Ref> operands = {},
                            std::span<const Relation> relations = {}) {
    Expr expr{kind,
              {symbol.extent.begin, tokens_[at_ - 1].extent.end},
              symbol.extent,
              {operands.begin(), operands.end()},
              {relations.begin(), relations.end()}};
    if (!operands.empty()) expr.extent.begin = std::min(expr.extent.begin, tree_.operand(expr, 0).extent.begin);
    refuse_misreadings(tree_, expr);
    tree_.exprs.push_back(std::move(expr));
    return tree_.exprs.size() - 1;
  }

  void definition() {
    const bool is_function = take().is("def");
    scope_.begin_definition(name(), is_function);
    if (is_function) {
      expect("(", "'(', as in `def f(x) = ...;` (a value is named with `let`)");
      while (!accept(")")) {
        scope_.add_argument(name());
        if (!peek().is(")")) expect(",", "',' or ')'");
      }
    }
    expect("=", is_function ? "'=', as in `def f(x) = ...;`" : "'=', as in `let x = ...;` (a function needs `def`)");
    const Body parsed = body();
    expect(";", "';' after the definition");
    scope_.end_definition(parsed);
  }

  Body body() {
    const std::size_t begin = tree_.exprs.size();
    return {begin, expression() + 1};
  }

  /// A run of choices in last place is flat, like a sum.
  Ref expression() {
    struct Open {
      const Token* symbol;
      Ref first, second;
    };
    std::vector<Open> open;
    Ref last = binary(Level::Or);
    while (peek().is("?") || peek().is("if")) {
      const Token& symbol = take();
      if (symbol.is("?")) {
        const Nested nested(*this, symbol);
        open.push_back({&symbol, last, expression()});
        expect(":", "':', as in `c ? x : y`");
      } else {
        open.push_back({&symbol, last, binary(Level::Or)});
        expect("else", "'else', as in `x if c else y`");
      }
      last = binary(Level::Or);
    }
    for (; !open.empty(); open.pop_back()) {
      const auto [symbol, first, second] = open.back();
      last = add(symbol->is("?") ? Kind::Choice : Kind::IfElse, *symbol, std::array{first, second, last});
    }
    return last;
  }

  /// Operators wait on a stack until one that binds no tighter follows.
  Ref binary(Level loosest) {
    struct Waiting {
      const Operator* infix;
      const Token* symbol;
      Ref left;
    };
    std::vector<Waiting> waiting;
    Ref last = unary(loosest);
    while (true) {
      const Operator* infix = peek_operator(infix_operators, loosest);
      for (; !waiting.empty() && (infix == nullptr || waiting.back().infix->level >= infix->level);
           waiting.pop_back()) {
        last = add(waiting.back().infix->kind, *waiting.back().symbol, std::array{waiting.back().left, last});
      }
      if (infix == nullptr) return last;
      if (infix->level == Level::Comparison) {
        last = comparison(last);
      } else {
        waiting.push_back({infix, &take(), last});
        last = unary(tighter(infix->level));
      }
    }
  }

  Ref comparison(Ref first) {
    const Token& symbol = peek();
    std::vector<Ref> operands{first};
    std::vector<Relation> relations;
    Kind kind = Kind::Compare;
    while (const Operator* infix = peek_operator(infix_operators, Level::Comparison)) {
      const Token& next = take();
      if (infix->kind == Kind::NotIn) expect("in", "'in', as in `x not in row`");
      if (operands.size() > 1 && (kind != Kind::Compare || infix->kind != Kind::Compare)) {
        tree_.text.fail(ErrorCode::syntax, next.extent,
                        "'in' cannot be part of a chain; put parentheses around each test, and join them with `&&`");
      }
      kind = infix->kind;
      relations.push_back(infix->relation);
      operands.push_back(binary(Level::BitOr));
    }
    return add(kind, symbol, operands, relations);
  }

  Ref unary(Level loosest) {
    if (const Operator* prefix = peek_operator(prefix_operators, loosest)) {
      const Token& symbol = take();
      const Nested nested(*this, symbol);
      if (prefix->kind == Kind::Minus) negated_ = &peek();
      return add(prefix->kind, symbol, std::array{binary(prefix->level)});
    }
    const Ref base = indexed();
    if (!peek().is("**")) return base;
    const Token& symbol = take();
    const Nested nested(*this, symbol);
    return add(Kind::Pow, symbol, std::array{base, unary(Level::Unary)});
  }

  Ref indexed() {
    Ref value = primary();
    while (peek().is("[")) {
      const Expr& tensor = tree_.exprs[value];
      if (tensor.kind == Kind::Free) tree_.free_names[tensor.index].indexed = true;
      const Token& opener = take();
      if (peek().is("]")) refuse("an index");
      value = add(Kind::Index, opener, list(opener, {value}));
    }
    if (accept(".")) refuse_member(tree_, tree_.exprs[value], name());
    return value;
  }

  /// Appends the expressions up to the bracket that closes `opener`.
  std::vector<Ref> list(const Token& opener, std::vector<Ref> items) {
    const Nested nested(*this, opener);
    const bool round = opener.is("(");
    const std::string_view closer = round ? ")" : "]";
    while (!accept(closer)) {
      items.push_back(expression());
      if (!peek().is(closer)) expect(",", round ? "',' or ')'" : "',' or ']'");
    }
    return items;
  }

  Ref primary() {
    if (peek().kind == Token::Kind::Name) return named(take());
    if (peek().kind == Token::Kind::Int || peek().kind == Token::Kind::Float) return number(take());
    const Token& opener = peek();
    expect("(", "an expression");
    const Nested nested(*this, opener);
    const Ref inner = expression();
    expect(")", "')'");
    tree_.exprs[inner].parenthesised = true;
    tree_.exprs[inner].extent = {opener.extent.begin, tokens_[at_ - 1].extent.end};
    return inner;
  }

  Ref named(const Token& token) {
    if (peek().is("(")) {
      const Ref call = add(Kind::Call, token, list(take(), {}));
      scope_.resolve_call(tree_.exprs[call]);
      return call;
    }
    const Ref value = add(Kind::Free, token);
    scope_.resolve_value(tree_.exprs[value]);
    return value;
  }

  Ref number(const Token& token) {
    constexpr std::uint64_t greatest = std::numeric_limits<std::int64_t>::max();
    // Hexadecimal spells a pattern of 64 bits, and the least int needs a magnitude one past the greatest.
    const bool hexadecimal = token.spelling.find_first_of("xX") != std::string_view::npos;
    if (!hexadecimal && token.integer > greatest + (&token == negated_ ? 1 : 0)) {
      tree_.text.fail(ErrorCode::syntax, token.extent,
                      "this int does not fit 64 bits with a sign; for its bits write `{:#x}`, or for a float add `.0`",
                      token.integer);
    }
    const Ref ref = add(token.kind == Token::Kind::Int ? Kind::Int : Kind::Float, token);
    tree_.exprs[ref].integer = static_cast<std::int64_t>(token.integer);
    tree_.exprs[ref].real = token.real;
    return ref;
  }

  Tree& tree_;
  Scope scope_;
  std::vector<Token> tokens_;
  std::size_t at_ = 0;
  int depth_ = 0;
  const Token* negated_ = nullptr;  ///< The token after the last unary minus.
};

}  // namespace

Tree parse(Text text) {
  if (text.source.size() > max_source_bytes) {
    fail(ErrorCode::limit, "the {} is {} bytes long, past the limit of {} KiB of source", text.role(),
         text.source.size(), max_source_bytes >> 10);
  }
  Tree tree{std::move(text)};
  Parser parser(tree, &prelude());
  parser.definitions();
  parser.result();
  return tree;
}

const Tree& prelude() {
  static const Tree tree = [] {
    Tree parsed{{std::string(embedded_grammar().front().text)}};
    Parser(parsed, nullptr).definitions();
    return parsed;
  }();
  return tree;
}

}  // namespace maskl::lang
