// What selects machine code besides the program. A caller's Signature becomes one once it has been checked.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "maskl/maskl.hpp"

namespace maskl::runtime {

/// What a program's q and kv count: the caller's tokens, or the slots of a lattice's boxes or of sorted groups.
enum class TokenOrder : std::uint8_t { callers, boxes, groups };

/// Every field has its final value. The parameters' types are in the program.
struct KernelKey {
  Device device{};
  DType dtype = DType::bf16;  ///< Of the output, and of all else that is not an 8-bit float.
  DType q_dtype = dtype;
  DType kv_dtype = dtype;
  int head_dim = 0;  ///< 0 for a block mask, which reads no q, k or v.
  int value_dim = head_dim;
  bool paged = false;
  bool dropout = false;
  bool backward = false;
  std::vector<std::string> d_params{};  ///< The parameters whose gradients backward computes.
  TokenOrder order = TokenOrder::callers;

  bool operator==(const KernelKey&) const = default;
};

/// For forward, after checking the dtypes and dims of q, k and v. It does not allocate.
KernelKey key_of(const Inputs& inputs);
/// For forward, after checking the signature's fields and filling in those left to their defaults.
KernelKey key_of(const Signature& signature);
inline KernelKey block_mask_key(Device device) { return {.device = device}; }

/// What a caller would give to ask for those kernels.
Signature signature_for(const KernelKey& key, std::vector<ParamType> params);

}  // namespace maskl::runtime
