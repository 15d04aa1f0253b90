// A score of the form outer * core(inner * score), without its two multiplications for each pair.
#pragma once

#include "ptx/common.cuh"

namespace maskl::device {

template <class Score>
class ScoreCore {
 public:
  MASKL_INLINE void open(const typename Score::Data& data, const Context& c, float scale) {
    if constexpr (Score::has_core) {
      inner_ = Score::inner(data, c, scale);
      outer_ = Score::outer(data, c, 1);
    }
  }

  /// Turns the products in [begin, end) into scores, in units of unit().
  template <i32 count>
  MASKL_INLINE void apply(const typename Score::Data& data, const Context& c, float (&scores)[count], i32 begin,
                          i32 end) const {
#pragma unroll
    for (i32 i = begin; i < end; ++i) scores[i] = Score::core(data, c, scores[i] * inner_);
  }

  MASKL_INLINE float unit() const { return Score::has_core ? outer_ : 1; }

 private:
  float inner_ = 1;
  float outer_ = 1;
};

}  // namespace maskl::device
