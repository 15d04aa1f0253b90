#include "compiler/lang/names.hpp"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "compiler/lang/builtins.hpp"
#include "compiler/lang/lexer.hpp"
#include "compiler/lang/limits.hpp"
#include "core/fail.hpp"

namespace maskl::lang {
namespace {

/// A name that the caller gave.
struct Binding {
  const ParamType* type = nullptr;  ///< Null for a constant.
  std::size_t constant = 0;
};

void check_type(const ParamType& type) {
  if (type.rank < 0 || type.rank > Tensor::max_rank) {
    fail(ErrorCode::binding, "'{}' has {} axes, but a parameter has 0 to {}", type.name, type.rank, Tensor::max_rank);
  }
  if (type.dtype >= DType::e4m3)
    fail(ErrorCode::binding, "a parameter such as '{}' cannot be {}", type.name, name_of(type.dtype));
}

bool is_function(const Tree& tree, std::string_view name) {
  return tree.find_definition(name, true) || prelude().find_definition(name, true);
}

class Resolver {
 public:
  Resolver(std::span<const Tree> trees, std::span<const Param> constants, std::span<const ParamType> types)
      : trees_(trees) {
    for (std::size_t i = 0; i < constants.size(); ++i) {
      if (std::holds_alternative<Tensor>(constants[i].value.held)) {
        fail(ErrorCode::binding, "the constant '{}' is a tensor, but only a host scalar can be baked in",
             constants[i].name);
      }
      bind(constants[i].name, {.constant = i});
    }
    for (const ParamType& type : types) {
      check_type(type);
      bind(type.name, {.type = &type});
    }
    for (const Tree& tree : trees) {
      for (const FreeName& name : tree.free_names) used_.insert(name.name);
    }
  }

  Names resolve(Purpose purpose) const {
    Names names;
    std::map<std::string_view, Parameter> parameters;
    for (const Tree& tree : trees_) {
      if (purpose == Purpose::MaskOnly && tree.text.is_score) continue;
      names.programs.push_back({&tree});
      for (const FreeName& name : tree.free_names) {
        if (meaning_unless_parameter(name)) continue;
        if (purpose != Purpose::Inspect && !bindings_.contains(name.name)) refuse_unbound(tree, name);
        Parameter& parameter = parameters[name.name];
        (tree.text.is_score ? parameter.in_score : parameter.in_mask) = true;
        if (parameters.size() <= ir::max_named_parameters) continue;
        tree.text.fail(ErrorCode::limit, name.first_use, "this name passes the limit of {} parameters",
                       ir::max_named_parameters);
      }
    }
    refuse_unused();

    for (auto [name, parameter] : parameters) {
      const auto bound = bindings_.find(name);
      if (bound == bindings_.end()) names.unbound |= set_of(names.parameters.size());
      parameter.type = bound == bindings_.end() ? ParamType{std::string(name)} : *bound->second.type;
      names.parameters.push_back(parameter);
    }
    for (Resolved& program : names.programs) {
      for (const FreeName& name : program.tree->free_names) {
        const auto index = static_cast<std::size_t>(std::distance(parameters.begin(), parameters.find(name.name)));
        program.meanings.push_back(meaning_unless_parameter(name).value_or(Meaning{Meaning::Kind::Parameter, index}));
      }
    }
    return names;
  }

 private:
  void bind(const std::string& name, Binding binding) {
    if (find_reserved(name) != nullptr || is_keyword(name)) {
      fail(ErrorCode::binding, "'{}' is built in, so it cannot be bound; choose another name", name);
    }
    const auto [earlier, added] = bindings_.emplace(name, binding);
    if (added) return;
    const bool baked = earlier->second.type == nullptr && binding.type != nullptr;
    fail(ErrorCode::binding, "'{}' is {}", name,
         baked ? "baked in as a constant, so it cannot be bound" : "bound twice");
  }

  std::optional<Meaning> meaning_unless_parameter(const FreeName& name) const {
    if (const auto bound = bindings_.find(name.name); bound != bindings_.end()) {
      if (bound->second.type != nullptr) return std::nullopt;
      return Meaning{Meaning::Kind::Constant, bound->second.constant};
    }
    const std::optional<std::size_t> definition = prelude().find_definition(name.name, false);
    if (!definition || name.indexed) return std::nullopt;
    return Meaning{Meaning::Kind::Prelude, *definition};
  }

  [[noreturn]] void refuse_unbound(const Tree& tree, const FreeName& name) const {
    std::vector<std::string_view> known;
    for (const auto& [bound, binding] : bindings_) known.push_back(bound);
    std::stable_partition(known.begin(), known.end(), [&](std::string_view bound) { return !used_.contains(bound); });
    for (const Reserved& reserved : reserved_names()) known.push_back(reserved.name);
    for (const Tree* home : {&tree, &prelude()}) {
      for (const Definition& definition : home->definitions) known.push_back(definition.name);
    }
    const std::string quoted = tree.text.quote(name.first_use);
    const std::string near = suggestion(name.name, known);
    tree.text.fail(ErrorCode::binding, name.first_use, "unknown name '{}'{} No parameter is bound to it{}", quoted,
                   near.empty() ? "." : near,
                   is_function(tree, name.name) ? fmt::format("; to call the function, write `{}(...)`", quoted) : "");
  }

  void refuse_unused() const {
    for (const auto& [name, binding] : bindings_) {
      if (used_.contains(name)) continue;
      const std::vector<std::string_view> known(used_.begin(), used_.end());
      fail(ErrorCode::binding, "'{}' is bound, but is unused: neither the mask nor the score has such a parameter{}",
           name, suggestion(name, known));
    }
  }

  std::span<const Tree> trees_;
  std::map<std::string_view, Binding> bindings_;
  std::set<std::string_view> used_;
};

}  // namespace

Names resolve_names(std::span<const Tree> trees, std::span<const Param> constants, std::span<const ParamType> types,
                    Purpose purpose) {
  Names names = Resolver(trees, constants, types).resolve(purpose);
  names.constants = constants;
  names.purpose = purpose;
  return names;
}

ir::Type type_of_constant(const Value& value) {
  if (std::holds_alternative<bool>(value.held)) return ir::Type::Bool;
  return std::holds_alternative<double>(value.held) ? ir::Type::Double : ir::Type::Int;
}

}  // namespace maskl::lang
