// What each name means at the parser's place in the text.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>
#include <unordered_map>

#include "compiler/lang/lexer.hpp"
#include "compiler/lang/syntax.hpp"

namespace maskl::lang {

/// MaskL's name for a function that NumPy, PyTorch or C calls something else. Other names are returned unchanged.
std::string_view native_function_name(std::string_view name);

class Scope {
 public:
  /// `outer` is the prelude, or null while that is being parsed.
  Scope(Tree& tree, const Tree* outer) : tree_(tree), outer_(outer) {}

  void begin_definition(const Token& name, bool is_function);
  void add_argument(const Token& name);
  void end_definition(Body body);

  /// Sets the kind and index of a name whose symbol is set.
  void resolve_value(Expr& name);
  /// The same for a call, whose operands are also set.
  void resolve_call(Expr& call) const;

 private:
  using Names = std::unordered_map<std::string_view, std::size_t>;

  void refuse_reserved(const Token& name) const;
  void check_arguments(const Expr& call, std::size_t expected, bool takes_more) const;
  [[noreturn]] void refuse_unknown_function(const Expr& call) const;

  Tree& tree_;
  const Tree* outer_;
  Names arguments_, lets_, functions_, free_names_;
  std::string_view defining_;
  bool defining_function_ = false;
};

}  // namespace maskl::lang
