// Gives built-in variables other meanings. It works on the syntax tree, since types are not known until a call.
#pragma once

#include <span>
#include <string>

#include "maskl/experimental_text.hpp"

namespace maskl::lang {

/// As experimental::substituted.
std::string substitute(const std::string& text, std::span<const experimental::Substitution> substitutions,
                       std::span<const std::string> bound);

}  // namespace maskl::lang
