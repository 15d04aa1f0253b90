// A reordered mask is still a mask: one whose q and kv are slots, and which reads their true positions from tables.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "compiler/schedule/order_form.hpp"

namespace maskl::schedule {

/// These follow the program's own parameters, for the queries and then for the keys: an i32 tensor of tokens, as in
/// abi::RowOrder, and the length and the offset as host scalars. So a new lattice compiles nothing.
inline constexpr std::size_t order_parameters = 6;
static_assert(ir::max_named_parameters + order_parameters <= ir::max_parameters);

/// The program for slots that count from 0. Its mask drops those that hold padding. Given `d_params`, it has
/// derivatives.
passes::Optimised reorder(const OrderForm& form, const std::vector<std::string>* d_params);

bool is_order_parameter(const Parameter& parameter);
/// Whether it is the mask of a reordered program.
bool is_reordered(const ir::Graph& graph, const passes::Hoisted& mask);

/// What the order of a side's tokens depends on.
ir::Uses uses_of_order(const OrderForm& form, std::size_t side);

}  // namespace maskl::schedule
