// Rewriting a mask or a score. These names may change in any release.
#pragma once

#include <string>
#include <vector>

#include "maskl/export.h"

namespace maskl::experimental {

struct Substitution {
  std::string name;        ///< A built-in variable, such as "h".
  std::string expression;  ///< Built-in names keep their own meanings in it, as in "h + first_head".
};

/// A mask or a score in which those variables stand for their expressions, also within the prelude. Only the
/// expressions that it needs are in the result, so a text that needs none comes back as it is. `bound` lists the names
/// that calls will bind, which can hide the prelude's values.
MASKL_API std::string substituted(const std::string& text, const std::vector<Substitution>& substitutions,
                                  const std::vector<std::string>& bound = {});

}  // namespace maskl::experimental
