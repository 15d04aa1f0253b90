// Matches the free names of a mask and a score with what the caller binds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "compiler/lang/lang.hpp"
#include "compiler/lang/syntax.hpp"

namespace maskl::lang {

/// What a free name stands for.
struct Meaning {
  enum class Kind : std::uint8_t { Parameter, Constant, Prelude };
  Kind kind;
  std::size_t index;  ///< Into the parameters, the constants, or the prelude's definitions.
};

/// A set of parameters, with a bit for each.
using ParameterSet = std::uint64_t;
constexpr ParameterSet set_of(std::size_t parameter) { return ParameterSet{1} << parameter; }

/// A tree and the meaning of each of its free names.
struct Resolved {
  const Tree* tree;
  std::vector<Meaning> meanings{};
};

struct Names {
  std::vector<Resolved> programs{};     ///< Those that the purpose needs, the mask first.
  std::vector<Parameter> parameters{};  ///< Sorted by name.
  ParameterSet unbound = 0;             ///< Those whose type is still to be inferred.
  std::span<const Param> constants{};
  Purpose purpose{};
};

/// Raises the binding errors, and the limit on parameters.
Names resolve_names(std::span<const Tree> trees, std::span<const Param> constants, std::span<const ParamType> types,
                    Purpose purpose);

/// Gives each unbound parameter the type that its use suggests.
void infer_types(Names& names);

/// The type that a constant has in a program.
ir::Type type_of_constant(const Value& value);

}  // namespace maskl::lang
