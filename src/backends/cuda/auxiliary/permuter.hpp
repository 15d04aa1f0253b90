#pragma once

#include <memory>
#include <string>

#include "runtime/reordering.hpp"

namespace maskl::cuda {

/// One module serves every dtype and lattice.
std::string permuter_source();

schedule::BoxCosts box_costs(const runtime::KernelKey& key);

std::unique_ptr<runtime::Permuter> make_permuter(const runtime::KernelKey& key);

}  // namespace maskl::cuda
