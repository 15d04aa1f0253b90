// The kernels that give a reordered program's slots their tokens.
#pragma once

#include <memory>
#include <string>

#include "backends/cuda/driver/deferred.hpp"
#include "runtime/reordering.hpp"

namespace maskl::cuda {

/// Those that a result of make_kernels() loads to plan and run the problem, or with derivatives for its backward.
void add_first_modules(const runtime::Kernels& kernels, const runtime::Problem& problem, ModuleList& modules);

std::string ordering_source(const schedule::OrderForm& form);
schedule::BoxCosts box_costs(const runtime::KernelKey& key);
std::unique_ptr<runtime::Orderer> make_orderer(const schedule::OrderForm& form, const runtime::KernelKey& key);

}  // namespace maskl::cuda
