// Gives a reordered program's slots their tokens.
#pragma once

#include "runtime/reordering.hpp"

namespace maskl::cpu {

schedule::BoxCosts box_costs(const runtime::KernelKey& key);
std::unique_ptr<runtime::Orderer> make_orderer(const schedule::OrderForm& form, const runtime::KernelKey& key);

}  // namespace maskl::cpu
