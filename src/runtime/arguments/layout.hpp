// From Inputs, in any of their layouts, to the one form that back ends see. Nothing here allocates unless it fails.
#pragma once

#include "maskl/maskl.hpp"
#include "runtime/call.hpp"

namespace maskl::runtime {

/// Checks the shapes of q and k, the lengths and the offsets. It reads no data, and ignores v.
abi::Batch batch_of(const Inputs& inputs);

/// For inputs that batch_of has accepted.
abi::LengthRules room_in(const Inputs& inputs);

/// Whether every sequence has max_len tokens, whatever the caller's memory holds.
inline bool has_fixed_length(const abi::Axis& axis) { return axis.starts == nullptr && axis.used == nullptr; }

/// For inputs that key_of has accepted. Checks what a forward pass reads besides its batch, and if `outputs` is not
/// null, what it writes.
Operands operands_of(const Inputs& inputs, const abi::Batch& batch, const Outputs* outputs);

/// `tensor` is [outer, heads, rows] or, if packed, [tokens, heads], and perhaps a dim.
Rows rows_of(const Tensor& tensor, bool packed);

/// The index of a parameter whose gradient is wanted. It must be a float parameter of the score.
std::size_t differentiable_index(const std::vector<Parameter>& parameters, const std::string& name);

/// Checks the gradients of a call whose operands and parameters have been checked.
GradientOperands gradients_of(const Inputs& inputs, const Outputs& outputs, const Gradients& gradients,
                              const std::vector<Parameter>& parameters, const RunOptions& options);

}  // namespace maskl::runtime
