// Merging two partial results by their log-sum-exps. Host and device code share this file.
#pragma once

#include "abi/batch.h"

#ifndef __CUDACC__
#include <cmath>
#endif

namespace maskl::abi {

/// Rows of any strides, indexed by three axes. The row of an lse is one value.
struct MergeTensor {
  enum Format : i32 { f16, bf16, f32 };
  void* data;
  i64 row_strides[3];
  i64 dim_stride;
  Format format;
};

struct MergePart {
  MergeTensor out, lse;
};

struct MergeArguments {
  MergePart first, second, merged;  ///< The merged lse has null data when it is not wanted.
  u32 rows;                         ///< Over all three axes.
  u32 middle_size, inner_size;
  i32 dim;
};

/// The index of a row's first element.
MASKL_SHARED i64 start_of(const MergeTensor& tensor, const MergeArguments& arguments, u32 row) {
  const u32 plane = row / arguments.inner_size;
  return plane / arguments.middle_size * tensor.row_strides[0] + plane % arguments.middle_size * tensor.row_strides[1] +
         row % arguments.inner_size * tensor.row_strides[2];
}

MASKL_SHARED float& lse_of(const MergePart& part, const MergeArguments& arguments, u32 row) {
  return static_cast<float*>(part.lse.data)[start_of(part.lse, arguments, row)];
}

struct MergeWeights {
  float first, second, lse;
};

MASKL_SHARED MergeWeights weights_of(const MergeArguments& arguments, u32 row) {
  constexpr float lowest_finite = -3.40282347e38F;
  const float first = lse_of(arguments.first, arguments, row);
  const float second = lse_of(arguments.second, arguments, row);
  if (first < lowest_finite && second < lowest_finite) return {0, 0, first};
  const float top = first > second ? first : second;
  const float first_share = expf(first - top);
  const float second_share = expf(second - top);
  const float total = first_share + second_share;
  return {first_share / total, second_share / total, top + logf(total)};
}

/// A part without weight may hold anything, NaN too.
MASKL_SHARED float weighted_sum(const MergeWeights& weights, float first, float second) {
  return (weights.first == 0 ? 0 : weights.first * first) + (weights.second == 0 ? 0 : weights.second * second);
}

}  // namespace maskl::abi
