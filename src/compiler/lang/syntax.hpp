// A parsed program, with its names resolved as far as the text alone allows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "compiler/lang/diagnostics.hpp"

namespace maskl::lang {

enum class Relation : std::uint8_t { Less, LessEqual, Greater, GreaterEqual, Equal, NotEqual };

struct Expr {
  enum class Kind : std::uint8_t {
    Int,
    Float,
    Reserved,     // index: into reserved_names()
    Argument,     // index: into the enclosing def's arguments
    Let,          // index: into the tree's definitions
    Free,         // index: into the tree's free names
    Call,         // index: into the tree's definitions
    PreludeCall,  // index: into the prelude's definitions
    Builtin,      // index: into builtins()
    Index,        // (tensor, index...)
    Plus,
    Minus,
    Not,
    Invert,
    Or,
    And,
    BitOr,
    BitXor,
    BitAnd,
    Shl,
    Shr,
    Add,
    Sub,
    Mul,
    Div,
    FloorDiv,
    Mod,
    Pow,
    Compare,  // one more operand than relations
    In,
    NotIn,
    Choice,  // (condition, x, y)
    IfElse,  // (x, condition, y)
  };

  Kind kind;
  Extent extent{};
  Extent symbol{};  ///< The operator, the name or the number.
  std::vector<std::size_t> operands{};
  std::vector<Relation> relations{};
  std::size_t index = 0;
  std::int64_t integer = 0;
  double real = 0;
  bool parenthesised = false;

  bool is_between(Kind first, Kind last) const { return kind >= first && kind <= last; }
};

/// A run of a tree's expressions. They are in postfix order, so a stack evaluates them without recursion.
struct Body {
  std::size_t begin = 0;
  std::size_t end = 0;
};

struct Definition {
  std::string name;
  bool is_function = false;
  std::size_t arguments = 0;
  Body body{};
};

/// A parameter, a constant or a value from the prelude, depending on what is bound.
struct FreeName {
  std::string name;
  Extent first_use;
  bool indexed = false;
};

struct Tree {
  Text text;
  std::vector<Expr> exprs{};
  std::vector<Definition> definitions{};
  std::vector<FreeName> free_names{};
  Body result{};

  const Expr& operand(const Expr& expr, std::size_t i) const { return exprs[expr.operands[i]]; }
  std::string quote(const Expr& expr) const { return text.quote(expr.extent); }
  std::optional<std::size_t> find_definition(std::string_view name, bool is_function) const;

  /// Whether a Pow's exponent is a literal int, which the lexer never makes negative unless it is hexadecimal.
  bool has_whole_exponent(const Expr& power) const {
    return operand(power, 1).kind == Expr::Kind::Int && operand(power, 1).integer >= 0;
  }
};

Tree parse(Text text);

/// grammar/prelude.maskl, which has definitions alone.
const Tree& prelude();

}  // namespace maskl::lang
