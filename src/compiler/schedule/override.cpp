#include "compiler/schedule/override.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <string>

namespace maskl::schedule {
namespace {

/// Earlier words are never freed, since another thread may be reading them.
struct Words {
  std::string text;
  const Words* earlier;
};

std::atomic<const Words*>& current() {
  static std::atomic<const Words*> words = [] {
    const char* given = std::getenv("MASKL_SCHEDULE");
    return new Words{given != nullptr ? given : "", nullptr};
  }();
  return words;
}

}  // namespace

void force(std::string_view words) { current() = new Words{std::string(words), current()}; }

bool forces_anything() { return !current().load()->text.empty(); }

bool is_forced(std::string_view name) {
  for (std::string_view rest = current().load()->text; !rest.empty();) {
    if (rest.starts_with('=')) return name == rest.substr(1);
    const std::string_view word = rest.substr(0, rest.find(','));
    if (!word.empty() && name.find(word) != std::string_view::npos) return true;
    rest.remove_prefix(std::min(word.size() + 1, rest.size()));
  }
  return false;
}

}  // namespace maskl::schedule
