// Turns sums in the workspace into a gradient of the caller's type, always in the same order.
#pragma once

#include "abi/tables.h"
#include "language/exact_sums.cuh"

namespace maskl::device {

template <HalfFloat Element>
MASKL_INLINE void store_narrow(void* data, i64 index, float value) {
  static_cast<Element*>(data)[index].bits = static_cast<unsigned short>(pack<Element>(value, 0));
}

/// A thread for each sum.
MASKL_INLINE void round_sums_kernel(const RoundingArguments& args) {
  const i64 index = static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= args.count) return;
  float sum = args.exact.words != nullptr ? value_of_words(args.exact, index) : 0;
#pragma unroll 16
  for (i32 part = 0; part < args.parts; ++part) sum += __ldg(args.floats + part * args.count + index);
  switch (args.type) {
    case GradientType::f32: static_cast<float*>(args.rounded)[index] = sum; break;
    case GradientType::f16: store_narrow<F16>(args.rounded, index, sum); break;
    case GradientType::bf16: store_narrow<BF16>(args.rounded, index, sum); break;
  }
}

}  // namespace maskl::device
