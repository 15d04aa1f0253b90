// Turns a warp's scores into weights in e4m3. That type spans only 2^18, so one reference for a whole row would round
// away the many light keys of a long context. Each tile's weights are relative to its own largest instead, and `worth`
// turns its product with the values into the row's unit.
#pragma once

#include "attention/softmax.cuh"
#include "ptx/wgmma.cuh"

namespace maskl::device {

template <i32 keys>
class E4M3Weights {
  using Scores = float[keys / 2];
  /// A tile's largest weight is 2 to this power.
  static constexpr float top_bits = 8;

 public:
  OnlineSoftmax softmax;
  u32 packed[keys / 8];  ///< Step k of the product takes four registers from 4 * k on.
  float worth[2];        ///< Of a packed weight of 1, in each row.

  /// Of a tile's two rows.
  struct Units {
    float maxima[2];
    float shifts[2];
  };

  /// The scores of pairs that are not kept must be -inf. Only integers have a maximum of three in one instruction, and
  /// floats that are not negative compare as they do.
  static MASKL_INLINE Units find_units(Scores& scores, float to_log2) {
    Units units;
    bool is_unusual = false;
#pragma unroll
    for (i32 row = 0; row < 2; ++row) {
      units.maxima[row] = over_row<i32>(scores, row, [](i32 a, i32 b) { return max(a, b); });
      units.shifts[row] = fmaf(-units.maxima[row], to_log2, top_bits);
      is_unusual |= is_negative(units.maxima[row]) | is_far(units.shifts[row]);
    }
    if (!uniform(is_unusual)) return units;

#pragma unroll
    for (i32 row = 0; row < 2; ++row) {
      const float nearest_zero = over_row<u32>(scores, row, [](u32 a, u32 b) { return min(a, b); });
      if (is_negative(units.maxima[row])) units.maxima[row] = nearest_zero;
      units.shifts[row] = units.maxima[row] == -infinity() ? 0 : fmaf(-units.maxima[row], to_log2, top_bits);
    }
    if (uniform(is_far(units.shifts[0]) || is_far(units.shifts[1]))) {
      float subtracted[2];
#pragma unroll
      for (i32 row = 0; row < 2; ++row) {
        subtracted[row] = is_far(units.shifts[row]) ? units.maxima[row] : 0;
        if (is_far(units.shifts[row])) units.shifts[row] = top_bits;
      }
#pragma unroll
      for (i32 i = 0; i < keys / 2; ++i) scores[i] -= subtracted[row_of_accumulator(i)];
    }
    return units;
  }

  /// The product of the old weights must be done. `sums` are of the new ones, before they are rounded.
  MASKL_INLINE void replace(const Scores& scores, const Units& units, float to_log2, float (&sums)[2]) {
    sums[0] = sums[1] = -0.0F;
#pragma unroll
    for (i32 i = 0; i < keys / 8; ++i) {
      const i32 row = i % 2;
      float four[4];
#pragma unroll
      for (i32 j = 0; j < 4; ++j)
        four[j] = fast_exp2(fmaf(scores[accumulator_of(row, i / 2 * 4 + j)], to_log2, units.shifts[row]));
      sums[row] += (four[0] + four[1]) + (four[2] + four[3]);
      packed[i] = pack_e4m3(four);
    }
  }

  /// Once the softmax has followed the tile's maxima.
  MASKL_INLINE void add(const Units& units, float to_log2, const float (&sums)[2]) {
#pragma unroll
    for (i32 row = 0; row < 2; ++row) {
      const float bits = fmaf(units.maxima[row] - softmax.reference[row], to_log2, -top_bits);
      worth[row] = units.maxima[row] == -infinity() ? 0 : fast_exp2(bits);
      softmax.sums[row] = fmaf(sums[row], worth[row], softmax.sums[row]);
    }
  }

  MASKL_INLINE void drop(i32 accumulator) {
    const i32 bit = bit_of_accumulator(accumulator);
    packed[bit / 4 * 2 + row_of_accumulator(accumulator)] &= ~(0xffU << bit % 4 * 8);
  }

 private:
  /// Reduces the bits of a row's scores, in all four of its lanes.
  template <class Bits, class Pick>
  static MASKL_INLINE float over_row(const Scores& scores, i32 row, Pick pick) {
    const auto at = [&](i32 bit) { return static_cast<Bits>(__float_as_uint(scores[accumulator_of(row, bit)])); };
    Bits halves[2] = {at(0), at(1)};
#pragma unroll
    for (i32 bit = 2; bit < keys / 4 - 2; bit += 2)
      halves[bit / 2 % 2] = pick(pick(halves[bit / 2 % 2], at(bit)), at(bit + 1));
    Bits best = pick(pick(pick(halves[0], at(keys / 4 - 2)), at(keys / 4 - 1)), halves[1]);
    best = pick(best, __shfl_xor_sync(all_lanes, best, 1));
    return __uint_as_float(pick(best, __shfl_xor_sync(all_lanes, best, 2)));
  }

  static MASKL_INLINE bool is_negative(float value) { return __float_as_int(value) < 0; }
  static MASKL_INLINE bool is_far(float shift) { return fabsf(shift) > OnlineSoftmax::fused_limit; }
};

}  // namespace maskl::device
