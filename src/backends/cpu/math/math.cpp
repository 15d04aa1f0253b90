#include "backends/cpu/math/math.hpp"

namespace maskl::cpu {

const std::vector<const Math*>& usable_maths() {
  // Never destroyed, because other threads may be attending while the process exits.
  static const auto* const usable = [] {
    auto* maths = new std::vector<const Math*>;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) maths->push_back(&avx512_math);
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw")) {
      static Math with_pairs = avx512_math;
      with_pairs.name = "AVX-512 BF16";
      with_pairs.by_pairs = &avx512_bf16_products;
      // It is known to beat two multiply-adds only on AMD's cores.
      maths->insert(__builtin_cpu_is("amd") ? maths->begin() : maths->end(), &with_pairs);
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) maths->push_back(&avx2_math);
#endif
    maths->push_back(&portable_math);
    return maths;
  }();
  return *usable;
}

}  // namespace maskl::cpu
