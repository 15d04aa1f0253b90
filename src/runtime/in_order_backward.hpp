// The backward pass of a program that learns a table of pairs, under a mask whose plan may have reordered the tokens.
// Such a gradient is stored a tile at a time, which only the caller's order allows, so each call plans that anew.
#pragma once

#include <memory>

#include "compiler/schedule/order_form.hpp"
#include "runtime/reordering.hpp"

namespace maskl::runtime {

bool stores_a_gradient(const passes::Optimised& program);

/// `plain` has derivatives.
std::unique_ptr<Kernels> make_in_order_backward(std::unique_ptr<Kernels> plain, schedule::OrderForm form,
                                                const KernelKey& key, KernelMakers makers);

}  // namespace maskl::runtime
