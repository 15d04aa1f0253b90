// Matrix products into panels, whatever instruction adds a term. Each instruction set compiles its own private copy.
#pragma once

#include "backends/cpu/math/math.hpp"
#include "backends/cpu/math/vector.hpp"

namespace maskl::cpu {
namespace {

inline constexpr int vectors_per_panel = panel_rows / width;

/// Panels of `depth` steps, which are `stride` floats apart.
struct RightFactor {
  const float* panels;
  int depth;
  int stride;
};

/// left x right, for rows `first` to `end` of left and `Panels` panels of right. The sums of a block of `Rows` rows
/// stay in registers until finish(row, panel, lane, sum) gets them.
template <class AddTerm, int Rows, int Panels, class Left, class Finish>
inline void multiply(Left left, int first, int end, RightFactor right, Finish finish) {
  constexpr int vectors = Panels * vectors_per_panel;
  for (; first + Rows <= end; first += Rows) {
    Floats sums[Rows][vectors] = {};
#pragma GCC unroll 4
    for (std::int64_t step = 0; step < right.depth; ++step) {
#pragma GCC unroll 16
      for (int row = 0; row < Rows; ++row) {
        const float& factor = left(std::int64_t{first} + row, step);
#pragma GCC unroll 16
        for (int v = 0; v < vectors; ++v) {
          const float* const lanes =
              right.panels + v / vectors_per_panel * right.stride + step * panel_rows + v % vectors_per_panel * width;
          if constexpr (vectors == 1) {
            sums[row][v] = AddTerm{}(sums[row][v], factor, load(lanes));
          } else {
            sums[row][v] = AddTerm{}(sums[row][v], splat(factor), load(lanes));
          }
        }
      }
    }
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 16
      for (int v = 0; v < vectors; ++v)
        finish(first + row, v / vectors_per_panel, v % vectors_per_panel * width, sums[row][v]);
    }
  }
  if constexpr (Rows > 1) multiply<AddTerm, (Rows == 6 ? 4 : Rows / 2), Panels>(left, first, end, right, finish);
}

template <class AddTerm, int Rows, int Panels>
[[gnu::flatten]] void score_panels(Vectors keys, const float* queries, float scale, int panels, float* scores) {
  const int stride = keys.dim * panel_rows;
  for (; panels >= Panels; panels -= Panels, queries += Panels * stride, scores += Panels * panel_scores) {
    multiply<AddTerm, Rows, Panels>([=](std::int64_t key, std::int64_t d) -> const float& { return keys[key][d]; }, 0,
                                    keys.count, {queries, keys.dim, stride},
                                    [=](int key, int panel, int lane, Floats sum) {
                                      store(scores + panel * panel_scores + key * panel_rows + lane, sum * scale);
                                    });
  }
  // Each key of a block takes a register for its address.
  if constexpr (Panels > 1) score_panels<AddTerm, 8, 1>(keys, queries, scale, panels, scores);
}

/// out = out x rescale + left x right, for the first `steps` of panels that are `stride` floats apart.
template <class AddTerm, int Rows, int Panels, class Left>
inline void add_to_panels(Left left, int steps, RightFactor right, const float* rescale, int panels, float* out,
                          int stride) {
  for (; panels >= Panels; panels -= Panels, rescale += Panels * panel_rows, out += Panels * stride) {
    multiply<AddTerm, Rows, Panels>(left, 0, steps, right, [=](int step, int panel, int lane, Floats sum) {
      float* target = out + panel * stride + step * panel_rows + lane;
      store(target, load(target) * load(rescale + panel * panel_rows + lane) + sum);
    });
    right.panels += Panels * right.stride;
  }
  if constexpr (Panels > 1) add_to_panels<AddTerm, 16, 1>(left, steps, right, rescale, panels, out, stride);
}

}  // namespace
}  // namespace maskl::cpu
