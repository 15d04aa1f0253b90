// Inputs whose batch and parameters have been checked. Once its variant exists, making one does not allocate.
#pragma once

#include "api/variant.hpp"

namespace maskl::api {

/// The options that a plan keeps.
struct PlanKind {
  bool batch_invariant = false;
  bool for_backward = false;
  bool trusts_reads = false;
  std::uint64_t stamp = 0;  ///< As runtime::Problem has it.
};
inline PlanKind kind_of(const RunOptions& options) {
  return {options.batch_invariant, options.for_backward, options.trust_reads};
}

struct Call {
  /// The call points into `inputs`.
  Call(const Variants& variants, const runtime::KernelKey& key, const Inputs& inputs, Need need);
  Call(const Variants& variants, const Inputs& inputs, Need need);

  Device device() const { return variant->key().device; }
  runtime::Problem problem(PlanKind kind = {}) const {
    return {batch,
            {arguments.data(), variant->parameters().size()},
            kind.batch_invariant,
            kind.for_backward,
            lengths,
            kind.trusts_reads,
            kind.stamp,
            pages,
            page_size};
  }

  abi::Batch batch;
  abi::LengthRules lengths;
  Arguments arguments;
  const Variant* variant;
  /// As runtime::Problem has them.
  runtime::PageTable pages{};
  std::int64_t page_size = 0;
};

/// Rounded up, so that scratch space can follow a plan in one workspace.
std::size_t plan_bytes_of(const Call& call, PlanKind kind);
std::size_t workspace_bytes_of(const Call& call, PlanKind kind);

runtime::Queue queue_of(Stream stream, int threads);

/// Fails on the first bad read of the mask, or with Need::MaskAndScore also of the score at a pair that is kept.
void check_reads(const Call& call, Need need, Stream stream);

/// Waits for the stream, and fails if the lengths or the offsets are bad.
void check_lengths_now(const Call& call, Stream stream);
/// The same, and also if a read of the mask is.
void check_mask_now(const Call& call, bool trusts_reads, const runtime::Queue& queue);

BlockMask block_mask_of(const Call& call, const BlockMaskOptions& options);

}  // namespace maskl::api
