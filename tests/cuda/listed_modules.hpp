// Bundles and `prepare` know a program's modules from Catalogue::all_modules alone.
#pragma once

#include <algorithm>
#include <optional>
#include <string>

#include "backends/cuda/catalogue.hpp"

namespace maskl::test {

/// The name of a kernel that could run the problem, whichever is chosen, with a module that is not listed; or empty.
/// `derived` is the same program with derivatives, and null unless the problem is for backward.
inline std::string kernel_with_unlisted_module(const cuda::Catalogue& plain, const cuda::Catalogue* derived,
                                               const runtime::Problem& problem) {
  const auto search = [&](const auto& kernels, const cuda::Catalogue& catalogue, bool plans, bool launches) {
    const cuda::ModuleList listed = catalogue.all_modules(derived != nullptr);
    const auto is_listed = [&](const cuda::DeferredModule* module) { return std::ranges::count(listed, module) > 0; };
    for (const auto& kernel : kernels) {
      std::optional<schedule::Part> part = kernel->propose(problem, {1, problem.batch.q.max_len});
      if (!part) continue;
      cuda::ModuleList needed;
      if (plans) kernel->add_plan_modules(&*part, needed);
      const cuda::Assignment work{problem, *part};
      if (launches) kernel->add_launch_modules(&work, needed);
      part->is_deterministic = true;
      if (launches) kernel->add_launch_modules(&work, needed);
      if (!std::ranges::all_of(needed, is_listed)) return kernel->name();
    }
    return std::string();
  };
  std::string found = search(plain.forward(), plain, true, true);
  if (derived == nullptr) return found;
  return found + search(plain.backward(), plain, true, false) + search(derived->backward(), *derived, false, true);
}

}  // namespace maskl::test
