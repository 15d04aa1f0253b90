// What selects machine code besides the program. A caller's Signature becomes one once it has been checked.
#pragma once

#include <string>
#include <vector>

#include "maskl/maskl.hpp"

namespace maskl::runtime {

/// Every field has its final value. The parameters' types are in the program.
struct KernelKey {
  Device device{};
  DType dtype = DType::bf16;
  DType kv_dtype = dtype;
  int head_dim = 0;  ///< 0 for a block mask, which reads no q, k or v.
  int value_dim = head_dim;
  bool paged = false;
  bool dropout = false;
  bool backward = false;
  std::vector<std::string> d_params{};  ///< The parameters whose gradients backward computes.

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
