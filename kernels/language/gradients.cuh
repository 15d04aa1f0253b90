// Sums the gradients of a score's parameters.
#pragma once

#include "language/exact_sums.cuh"
#include "language/lookup.cuh"
#include "language/tile_view.cuh"

namespace maskl::device {

/// What a read's indices depend on within a tile, or within each of its squares where aligns_squares() holds.
enum class Reach { head, query, key, distance, distance_in_squares, pair };

/// Where a pair has no weight, its derivatives may be NaN.
MASKL_INLINE float if_weighted(float weight, float amount) { return weight == 0 ? 0 : amount; }
MASKL_INLINE float weighted(float weight, float derivative) { return if_weighted(weight, weight * derivative); }

/// A pair's score, and its derivatives by the scaled logit and by each read of a parameter that wants a gradient.
template <i32 reads>
struct Derived {
  struct Read {
    float* gradient;  ///< Null when the read is out of range.
    float by_read;
  };
  float value;
  float by_score;
  Read of[reads > 0 ? reads : 1];
};

/// Not a lambda, because NVRTC takes a generic one for host code.
template <class Index>
MASKL_INLINE void descend(i64& offset, bool& is_inside, u32 size, Index index) {
  is_inside &= position_of(index, size) < size;
  offset = offset * size + position_of(index, size);
}

/// The element of a row-major `gradient` that matches a read of `tensor`.
template <class Element, i32 rank, class... Index>
MASKL_INLINE float* gradient_of(float* gradient, const TensorParam<Element, rank>& tensor, Index... indices) {
  i64 offset = 0;
  bool is_inside = true;
  i32 axis = 0;
  (descend(offset, is_inside, static_cast<u32>(tensor.axes[axis++].size), indices), ...);
  return is_inside ? gradient + offset : nullptr;
}

/// Neighbouring pairs tend to read the same element, so a thread adds to memory only when the element changes.
class GradientRun {
 public:
  MASKL_INLINE void add(ExactSums sums, float* gradient, float amount) {
    if (gradient != gradient_) {
      flush(sums);
      gradient_ = gradient;
    }
    sum_ += amount;
  }

  /// Called by the whole warp, which adds once if all its lanes are on one element.
  MASKL_INLINE void finish(ExactSums sums) {
    const u64 mine = reinterpret_cast<u64>(gradient_);
    if (__all_sync(all_lanes, mine == __shfl_sync(all_lanes, mine, 0))) {
      sum_ = warp_sum(sum_);
      if (lane_index() != 0) sum_ = 0;
    }
    flush(sums);
  }

 private:
  MASKL_INLINE void flush(ExactSums sums) {
    if (gradient_ != nullptr && sum_ != 0) add_to(sums, gradient_, sum_);
    sum_ = 0;
  }

  float* gradient_ = nullptr;
  float sum_ = 0;
};

}  // namespace maskl::device
