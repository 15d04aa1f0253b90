// From Inputs, in any of their layouts, to the one form that back ends see. Nothing here allocates unless it fails.
#pragma once

#include "maskl/maskl.hpp"
#include "runtime/call.hpp"

namespace maskl::api {

/// Checks the shapes of q and k, the lengths and the offsets. It reads no data, and ignores v.
abi::Batch batch_of(const Inputs& inputs);

/// For inputs that batch_of has accepted.
abi::LengthRules room_in(const Inputs& inputs);

using runtime::has_queries;

/// Whether every sequence has max_len tokens, whatever the caller's memory holds.
inline bool has_fixed_length(const abi::Axis& axis) { return axis.starts == nullptr && axis.used == nullptr; }

/// Checks the dtypes and dims of q, k and v, and fills in every field but the parameters.
Signature tensor_signature(const Inputs& inputs);
/// Checks a signature's fields, and fills in those left to their defaults. It drops the parameters and backward.
Signature tensor_signature(const Signature& signature);

/// Checks what a forward pass reads besides its batch, and if `outputs` is not null, what it writes.
runtime::Operands operands_of(const Inputs& inputs, const abi::Batch& batch, const Outputs* outputs);

/// `tensor` is [outer, heads, rows] or, if packed, [tokens, heads], and perhaps a dim.
runtime::Rows rows_of(const Tensor& tensor, bool packed);

/// Checks the gradients of a call whose operands and parameters have been checked.
runtime::GradientOperands gradients_of(const Inputs& inputs, const Outputs& outputs, const Gradients& gradients,
                                       const std::vector<Parameter>& parameters, const RunOptions& options);

}  // namespace maskl::api
