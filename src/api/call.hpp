// Inputs whose batch and parameters have been checked. Once its variant exists, making one does not allocate.
#pragma once

#include "api/variant.hpp"

namespace maskl::api {

/// The options that a plan keeps.
struct PlanKind {
  bool batch_invariant = false;
  bool for_backward = false;
};
inline PlanKind kind_of(const RunOptions& options) { return {options.batch_invariant, options.for_backward}; }

struct Call {
  /// `tensors` is what tensor_signature gave. The call points into `inputs`.
  Call(const Variants& variants, const Signature& tensors, const Inputs& inputs, Need need);
  Call(const Variants& variants, const Inputs& inputs, Need need);

  Device device() const { return variant->tensors().device; }
  runtime::Problem problem(PlanKind kind = {}) const {
    return {batch, {arguments.data(), variant->parameters().size()}, kind.batch_invariant, kind.for_backward};
  }

  abi::Batch batch;
  Arguments arguments;
  const Variant* variant;
};

/// For a call that reads no q, k or v.
inline Signature mask_signature(Device device) { return {.device = device, .head_dim = 0}; }

/// Rounded up, so that scratch space can follow a plan in one workspace.
std::size_t plan_bytes_of(const Call& call, PlanKind kind);
std::size_t workspace_bytes_of(const Call& call, PlanKind kind);

runtime::Queue queue_of(Stream stream, int threads);

/// Fails on the first bad read of the mask, or with Need::MaskAndScore also of the score at a pair that is kept.
void check_reads(const Call& call, Need need, Stream stream);

BlockMask block_mask_of(const Call& call, const BlockMaskOptions& options);

}  // namespace maskl::api
