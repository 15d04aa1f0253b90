// The names and functions that the language itself provides.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "compiler/ir/op.hpp"

namespace maskl::lang {

/// A name that cannot be bound, defined or used for an argument.
struct Reserved {
  enum class Kind : std::uint8_t { Var, True, False, Infinity };
  std::string_view name;
  Kind kind;
  ir::Var var{};

  ir::Type type() const {
    if (kind == Kind::True || kind == Kind::False) return ir::Type::Bool;
    return kind == Kind::Infinity || var == ir::Var::Score ? ir::Type::Float : ir::Type::Int;
  }
};
std::span<const Reserved> reserved_names();
/// Null if the name is free.
const Reserved* find_reserved(std::string_view name);

struct Builtin {
  /// How the arguments are typed.
  enum class Form : std::uint8_t {
    Numbers,  // all ints, or else all floats; `op` is folded over them
    Reals,
    Ints,
    Clamp,
    Where,
    Convert,  // to `gives`
    Row,      // a row comes first
    Reduce,   // `op` is folded over the entries of a row
    Dot,
    WithGradient,
  };
  std::string_view name;
  Form form;
  ir::Op op;
  std::size_t arguments;
  bool takes_more = false;
  ir::Type gives{};

  /// min and max reduce a row when they are given one argument.
  bool reduces(std::size_t given) const {
    return form == Form::Reduce || form == Form::Dot || (form == Form::Numbers && takes_more && given == 1);
  }
};
std::span<const Builtin> builtins();

}  // namespace maskl::lang
