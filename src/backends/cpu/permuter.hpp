#pragma once

#include <memory>

#include "runtime/reordering.hpp"

namespace maskl::cpu {

std::unique_ptr<runtime::Permuter> make_permuter(const runtime::KernelKey& key);

}  // namespace maskl::cpu
