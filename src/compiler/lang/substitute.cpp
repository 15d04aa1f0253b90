// Each new meaning becomes a `let` ahead of the text, where none of the text's own definitions can capture its names.
// The definitions of the prelude that read a substituted variable follow, as copies under new names.
#include "compiler/lang/substitute.hpp"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "compiler/lang/builtins.hpp"
#include "compiler/lang/lexer.hpp"
#include "compiler/lang/syntax.hpp"
#include "core/fail.hpp"

namespace maskl::lang {
namespace {

using experimental::Substitution;
using Kind = Expr::Kind;

Tree parse_either(const std::string& source) {
  Text text{source};
  const auto is_score = [](const Token& token) { return token.spelling == "score"; };
  text.is_score = std::ranges::any_of(tokenize(text), is_score);
  return parse(std::move(text));
}

std::span<const Expr> exprs_of(const Tree& tree, Body body) {
  return std::span(tree.exprs).subspan(body.begin, body.end - body.begin);
}

class Substituter {
 public:
  Substituter(const std::string& text, std::span<const Substitution> substitutions, std::span<const std::string> bound)
      : tree_(parse_either(text)), bound_(bound) {
    std::string all = text;
    for (const Substitution& substitution : substitutions) {
      add_meaning(substitution);
      all += " " + substitution.expression;
    }
    for (int number = 0; all.find(prefix_) != std::string::npos; ++number) prefix_ = fmt::format("new{}_", number);
    for (const Definition& definition : prelude().definitions) {
      const auto changes = [&](const Expr& expr) { return is_substituted(expr) || is_changed_definition(expr); };
      changed_.push_back(std::ranges::any_of(exprs_of(prelude(), definition.body), changes));
    }
  }

  std::string run() {
    std::string result = renamed(tree_, tree_.exprs, {0, tree_.text.source.size()});
    // A definition needs only earlier ones.
    for (std::size_t index = prelude().definitions.size(); index-- > 0;) {
      if (copied_.contains(index)) result.insert(0, copy_of(prelude().definitions[index]));
    }
    for (const ir::Var var : read_) {
      result.insert(0, fmt::format("let {}{} = {};\n", prefix_, name_of(var), meanings_.at(var)));
    }
    return result;
  }

 private:
  void add_meaning(const Substitution& substitution) {
    const Reserved* name = find_reserved(substitution.name);
    if (name == nullptr || name->kind != Reserved::Kind::Var) {
      fail(ErrorCode::argument, "only a built-in variable, such as h, can be substituted; got '{}'", substitution.name);
    }
    const Tree meaning = parse_either(substitution.expression);
    if (!meaning.definitions.empty()) {
      fail(ErrorCode::argument, "what stands for '{}' must be one expression, without definitions", substitution.name);
    }
    if (!meanings_.emplace(name->var, meaning.text.view(meaning.exprs.back().extent)).second) {
      fail(ErrorCode::argument, "'{}' is substituted twice", name_of(name->var));
    }
  }

  bool is_substituted(const Expr& expr) const {
    if (expr.kind != Kind::Reserved) return false;
    const Reserved& name = reserved_names()[expr.index];
    return name.kind == Reserved::Kind::Var && meanings_.contains(name.var);
  }

  /// For an expression of the prelude.
  bool is_changed_definition(const Expr& expr) const {
    return (expr.kind == Kind::Let || expr.kind == Kind::Call) && changed_[expr.index];
  }

  /// The definition of the prelude that an expression names, if it needs a copy.
  std::optional<std::size_t> definition_to_copy(const Tree& tree, const Expr& expr) const {
    std::optional<std::size_t> index;
    if (&tree == &prelude()) {
      // A parameter could hide a value that a copy left under its own name.
      if (expr.kind == Kind::Let || is_changed_definition(expr)) index = expr.index;
      return index;
    }
    if (expr.kind == Kind::PreludeCall) index = expr.index;
    if (expr.kind == Kind::Free) {
      const FreeName& name = tree.free_names[expr.index];
      if (!name.indexed && std::ranges::count(bound_, name.name) == 0)
        index = prelude().find_definition(name.name, false);
    }
    return index && changed_[*index] ? index : std::nullopt;
  }

  std::optional<std::string> new_name(const Tree& tree, const Expr& expr) {
    if (is_substituted(expr)) {
      const ir::Var var = *read_.insert(reserved_names()[expr.index].var).first;
      return prefix_ + std::string(name_of(var));
    }
    if (&tree == &prelude() && expr.kind == Kind::Argument) return fmt::format("x{}", expr.index);
    const std::optional<std::size_t> index = definition_to_copy(tree, expr);
    if (!index) return std::nullopt;
    copied_.insert(*index);
    return prefix_ + prelude().definitions[*index].name;
  }

  std::string renamed(const Tree& tree, std::span<const Expr> exprs, Extent extent) {
    std::map<std::size_t, std::pair<std::size_t, std::string>> edits;
    for (const Expr& expr : exprs) {
      if (const auto name = new_name(tree, expr)) edits[expr.symbol.begin] = {expr.symbol.end, *name};
    }
    std::string text;
    for (const auto& [begin, edit] : edits) {
      text.append(tree.text.view({std::exchange(extent.begin, edit.first), begin})).append(edit.second);
    }
    return text.append(tree.text.view(extent));
  }

  std::string copy_of(const Definition& definition) {
    const std::span<const Expr> exprs = exprs_of(prelude(), definition.body);
    const std::string body = renamed(prelude(), exprs, exprs.back().extent);
    if (!definition.is_function) return fmt::format("let {}{} = {};\n", prefix_, definition.name, body);
    std::string arguments;
    for (std::size_t i = 0; i < definition.arguments; ++i) arguments += fmt::format("{}x{}", i == 0 ? "" : ", ", i);
    return fmt::format("def {}{}({}) = {};\n", prefix_, definition.name, arguments, body);
  }

  const Tree tree_;
  std::span<const std::string> bound_;
  std::map<ir::Var, std::string> meanings_;
  std::string prefix_ = "new_";
  std::vector<bool> changed_;  ///< For each definition of the prelude.
  std::set<ir::Var> read_;
  std::set<std::size_t> copied_;
};

}  // namespace

std::string substitute(const std::string& text, std::span<const Substitution> substitutions,
                       std::span<const std::string> bound) {
  return text.empty() ? text : Substituter(text, substitutions, bound).run();
}

}  // namespace maskl::lang
