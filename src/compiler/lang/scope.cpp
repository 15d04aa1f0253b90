#include "compiler/lang/scope.hpp"

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "compiler/lang/builtins.hpp"

namespace maskl::lang {

std::string_view native_function_name(std::string_view name) {
  static constexpr auto aliases = std::to_array<std::pair<std::string_view, std::string_view>>({
      {"minimum", "min"},
      {"maximum", "max"},
      {"clip", "clamp"},
      {"absolute", "abs"},
      {"select", "where"},
      {"power", "pow"},
      {"amin", "min"},
      {"amax", "max"},
      {"arctan", "atan"},
      {"bfloat16", "bf16"},
      {"half", "f16"},
      {"ln", "log"},
      {"trunc", "int"},
      {"long", "int"},
      {"searchsorted", "segment"},
  });
  for (const auto& [foreign, native] : aliases) {
    if (name == foreign) return native;
  }
  return name;
}

std::optional<std::size_t> Tree::find_definition(std::string_view name, bool is_function) const {
  for (std::size_t i = 0; i < definitions.size(); ++i) {
    if (definitions[i].name == name && definitions[i].is_function == is_function) return i;
  }
  return std::nullopt;
}

void Scope::refuse_reserved(const Token& name) const {
  if (find_reserved(name.spelling) == nullptr) return;
  tree_.text.fail(ErrorCode::type, name.extent,
                  "'{}' is built in, so it cannot be defined or used for an argument; choose another name",
                  name.spelling);
}

void Scope::begin_definition(const Token& name, bool is_function) {
  refuse_reserved(name);
  defining_ = name.spelling;
  defining_function_ = is_function;
}

void Scope::add_argument(const Token& name) {
  refuse_reserved(name);
  if (arguments_.emplace(name.spelling, arguments_.size()).second) return;
  tree_.text.fail(ErrorCode::type, name.extent, "two arguments are named '{}'", tree_.text.quote(name.extent));
}

void Scope::end_definition(Body body) {
  (defining_function_ ? functions_ : lets_)[defining_] = tree_.definitions.size();
  tree_.definitions.push_back({std::string(defining_), defining_function_, arguments_.size(), body});
  arguments_ = {};
  defining_function_ = false;
}

void Scope::resolve_value(Expr& name) {
  const std::string_view spelling = tree_.text.view(name.symbol);
  const auto found_in = [&](const Names& names, Expr::Kind kind) {
    const auto found = names.find(spelling);
    if (found == names.end()) return false;
    name.kind = kind;
    name.index = found->second;
    return true;
  };
  if (const Reserved* reserved = find_reserved(spelling)) {
    if (reserved->var == ir::Var::Score && !tree_.text.is_score) {
      tree_.text.fail(ErrorCode::type, name.symbol,
                      "a mask cannot read 'score'; to drop pairs by it, use the score `where(keep, score, -inf)`");
    }
    name.kind = Expr::Kind::Reserved;
    name.index = static_cast<std::size_t>(reserved - reserved_names().data());
  } else if (!found_in(arguments_, Expr::Kind::Argument) && !found_in(lets_, Expr::Kind::Let)) {
    if (free_names_.emplace(spelling, free_names_.size()).second) {
      tree_.free_names.push_back({std::string(spelling), name.symbol});
    }
    found_in(free_names_, Expr::Kind::Free);
  }
}

void Scope::check_arguments(const Expr& call, std::size_t expected, bool takes_more) const {
  const std::size_t given = call.operands.size();
  if (given == expected || (takes_more && given > expected)) return;
  tree_.text.fail(ErrorCode::type, call.extent, "'{}' takes {}{}, not {}", tree_.text.quote(call.symbol),
                  takes_more ? "at least " : "", counted(expected, "argument", "arguments"), given);
}

void Scope::resolve_call(Expr& call) const {
  const std::string_view spelling = tree_.text.view(call.symbol);
  if (defining_function_ && spelling == defining_) {
    tree_.text.fail(ErrorCode::type, call.symbol, "'{}' calls itself, but a def is inlined, so there is no recursion",
                    tree_.text.quote(call.symbol));
  }
  const auto call_definition = [&](Expr::Kind kind, const Tree& home, std::size_t index) {
    call.kind = kind;
    call.index = index;
    check_arguments(call, home.definitions[index].arguments, false);
  };
  if (const auto own = functions_.find(spelling); own != functions_.end()) {
    call_definition(Expr::Kind::Call, tree_, own->second);
  } else if (const auto index = outer_ != nullptr ? outer_->find_definition(spelling, true) : std::nullopt) {
    call_definition(Expr::Kind::PreludeCall, *outer_, *index);
  } else {
    const auto builtin = std::ranges::find(builtins(), spelling, &Builtin::name);
    if (builtin == builtins().end()) refuse_unknown_function(call);
    call.kind = Expr::Kind::Builtin;
    call.index = static_cast<std::size_t>(builtin - builtins().begin());
    check_arguments(call, builtin->arguments, builtin->takes_more);
  }
}

void Scope::refuse_unknown_function(const Expr& call) const {
  const std::string name = tree_.text.quote(call.symbol);
  if (find_reserved(name) != nullptr || arguments_.contains(name) || lets_.contains(name) ||
      (outer_ != nullptr && outer_->find_definition(name, false))) {
    tree_.text.fail(ErrorCode::type, call.symbol,
                    "'{0}' is a value, not a function; write `{0}`, or `{0}[...]` if it is a tensor", name);
  }
  std::vector<std::string_view> known;
  for (const Tree* home : {static_cast<const Tree*>(&tree_), outer_}) {
    if (home == nullptr) continue;
    for (const Definition& definition : home->definitions) {
      if (definition.is_function) known.push_back(definition.name);
    }
  }
  for (const Builtin& builtin : builtins()) known.push_back(builtin.name);

  const std::string_view native = native_function_name(name);
  const std::string near = native != name ? fmt::format("; did you mean '{}'?", native) : suggestion(name, known);
  tree_.text.fail(ErrorCode::type, call.symbol,
                  "unknown function '{0}'{1} A tensor is read as `{0}[...]`, and a def comes before its use", name,
                  near.empty() ? "." : near);
}

}  // namespace maskl::lang
