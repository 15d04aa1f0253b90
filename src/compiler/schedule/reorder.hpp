// A reordered mask is still a mask: one whose q and kv are slots, from which it works out the true positions.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "compiler/schedule/boxes.hpp"

namespace maskl::schedule {

/// The boxes reach the program as host scalars after its own parameters, so a new lattice compiles nothing.
inline constexpr std::size_t box_parameters = 21;
std::array<Value, box_parameters> box_arguments(const Boxes& boxes);

/// Dropout's pattern follows the positions that kernels see, and parameters are limited.
inline bool needs_callers_order(bool has_dropout, std::size_t parameters) {
  return has_dropout || parameters + box_parameters > ir::max_parameters;
}

/// The program for slots that count from 0. Its mask drops those that hold padding. Given `d_params`, it has
/// derivatives.
passes::Optimised reorder(const LatticeForm& form, const std::vector<std::string>* d_params);

/// The tokens of a box in a call of a reordered program, and 0 for any other program.
int box_tokens(const ir::Graph& graph, std::span<const Value* const> arguments);

}  // namespace maskl::schedule
