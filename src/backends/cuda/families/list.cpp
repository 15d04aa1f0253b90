#include "backends/cuda/families/list.hpp"

namespace maskl::cuda {

std::span<const KernelFamily> kernel_families() {
  static constexpr KernelFamily families[] = {
      {add_hopper_forward, add_hopper_backward, true},
      {add_portable_forward, add_portable_backward, true},
      {add_decoding, nullptr},
      {add_gathering, add_gathering_backward},
  };
  return families;
}

}  // namespace maskl::cuda
