#include "compiler/lang/substitute.hpp"
#include "maskl/experimental_text.hpp"

namespace maskl::experimental {

std::string substituted(const std::string& text, const std::vector<Substitution>& substitutions,
                        const std::vector<std::string>& bound) {
  return lang::substitute(text, substitutions, bound);
}

}  // namespace maskl::experimental
