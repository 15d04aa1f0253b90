// Products by vdpbf16ps, which adds two exact terms to each lane, the high half's first, and rounds after each.
#define MASKL_VECTOR_FLOATS 16
#include <immintrin.h>

#include "backends/cpu/math/multiply.hpp"

namespace maskl::cpu {
namespace {

using Halves = std::uint16_t __attribute__((vector_size(sizeof(Floats))));

constexpr int halves = 2 * width;
constexpr int key_pairs = tile_columns / 2;

struct AddPairs {
  Floats operator()(Floats sum, Floats left, Floats right) const {
    return _mm512_dpbf16_ps(sum, __builtin_bit_cast(__m512bh, left), __builtin_bit_cast(__m512bh, right));
  }
  /// GCC would broadcast by an instruction of its own, and then take 1.4 times as long.
  Floats operator()(Floats sum, const float& left, Floats right) const {
    asm("vdpbf16ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(right), "m"(left));
    return sum;
  }
};

/// Each lane has one half of x above one of y. So a sum takes its keys in order, and how they pair changes no bit.
template <int from_x, int from_y, int... half>
Floats paired(Halves x, Halves y, std::integer_sequence<int, half...> /*halves*/) {
  return __builtin_bit_cast(Floats,
                            __builtin_shufflevector(x, y, (half / 2 + (half % 2 == 1 ? from_x : halves + from_y))...));
}

template <int from_x, int from_y>
Floats paired(Halves x, Halves y) {
  return paired<from_x, from_y>(x, y, std::make_integer_sequence<int, halves>{});
}

void pair_weights(const float* weights, int count, float* pairs) {
  for (int key = 0; key < count; key += 2, weights += 2 * panel_rows, pairs += panel_rows) {
    const Floats second = key + 1 < count ? load(weights + panel_rows) : Floats{};
    const auto both = __builtin_bit_cast(Halves, _mm512_cvtne2ps_pbh(second, load(weights)));
    store(pairs, paired<0, width>(both, both));
  }
}

/// Takes up to `width` of each value's words, from `first` on.
void pair_values(Vectors values, int first, int words, float (*pairs)[halves]) {
  const auto wanted = static_cast<__mmask16>((1U << words) - 1);
  const auto part_of = [&](int key) {
    return __builtin_bit_cast(Halves, _mm512_maskz_loadu_ps(wanted, values[key] + first));
  };
  for (int key = 0; key < values.count; key += 2, ++pairs) {
    const Halves x = part_of(key);
    const Halves y = key + 1 < values.count ? part_of(key + 1) : Halves{};
    store(*pairs, paired<0, 0>(x, y));
    store(*pairs + width, paired<width, width>(x, y));
  }
}

[[gnu::flatten]] void gather(Vectors values, const float* weights, const float* rescale, int panels, float* out) {
  alignas(Floats) float weight_pairs[tile_panels][key_pairs * panel_rows];
  alignas(Floats) float value_pairs[key_pairs][halves];
  for (int panel = 0; panel < panels; ++panel)
    pair_weights(weights + panel * panel_scores, values.count, weight_pairs[panel]);
  const RightFactor right{weight_pairs[0], (values.count + 1) / 2, key_pairs * panel_rows};
  for (int first = 0; first < values.dim; first += width) {
    const int words = values.dim - first < width ? values.dim - first : width;
    pair_values(values, first, words, value_pairs);
    add_to_panels<AddPairs, 4, tile_panels>(
        [&](std::int64_t d, std::int64_t pair) -> const float& { return value_pairs[pair][d]; }, 2 * words, right,
        rescale, panels, out + 2 * first * panel_rows, 2 * values.dim * panel_rows);
  }
}

}  // namespace

constinit const Products avx512_bf16_products{score_panels<AddPairs, 6, tile_panels>, gather};

}  // namespace maskl::cpu
