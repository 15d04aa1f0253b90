// A row's partial result for one run. Its values are f16 times a power of two, which puts the greatest near f16's
// limit. They lie in the order in which a row's four lanes hold them, 16 bytes at a time.
#pragma once

#include "gather/hopper/copies.cuh"
#include "gather/scattered_rows.cuh"

namespace maskl::device {

template <class Config>
class RunResults {
  static constexpr i32 count = accumulators_for(Config::value_dim);
  static constexpr i32 lane_chunks = round_up(Config::value_dim, run_result_columns) / run_result_columns;
  static constexpr i32 row_chunks = lane_chunks * QuadLayout::row_lanes;

 public:
  MASKL_INLINE explicit RunResults(const KeyMajorArguments& args) : args_(args) {}

  MASKL_INLINE void store(i64 index, bool exists, i32 which, PartialWeight weight, const float (&values)[count]) const {
    constexpr u32 one_binade = 1U << 23;
    float greatest = 0;
#pragma unroll
    for (i32 bit = 0; bit < count / 2; ++bit) greatest = fmaxf(greatest, fabsf(values[accumulator_of(which, bit)]));
    const u32 unit = (max(__float_as_uint(max_over_row(greatest)) / one_binade, 15U) - 14) * one_binade;
    const float factor = __uint_as_float(254 * one_binade - unit);
    if (!exists) return;
    if (lane_index() % QuadLayout::row_lanes == 0) args_.run_weights[index] = {weight, __uint_as_float(unit)};
#pragma unroll
    for (i32 chunk = 0; chunk < lane_chunks; ++chunk) {
      const auto two = [&](i32 i) {
        const i32 at = accumulator_of(which, 8 * chunk + 2 * i);
        return at < count ? pack<F16>(values[at] * factor, values[at + 1] * factor) : 0;
      };
      mine_of(index)[chunk * QuadLayout::row_lanes] = {two(0), two(1), two(2), two(3)};
    }
  }

  /// Brings what add() will read close.
  template <class Where>
  MASKL_INLINE void prefetch(const Where& where) const {
#pragma unroll
    for (i32 which = 0; which < 2; ++which) {
#pragma unroll 1
      for (i32 run = lane_index() % QuadLayout::row_lanes; run < where.runs[which]; run += QuadLayout::row_lanes) {
        const i64 index = where.partial(which) + run * args_.plan.heads;
        prefetch_line(args_.run_weights + index);
#pragma unroll
        for (i32 chunk = 0; chunk < row_chunks; chunk += slab_chunks) prefetch_line(row_at(index) + chunk);
      }
    }
    __syncwarp();
  }

  /// Adds the results of a thread's rows' runs, in the order of their lists.
  template <class Where>
  MASKL_INLINE void add(const Where& where, RowWeights& weights, float (&values)[count]) const {
    constexpr i32 at_once = 2;
    const i32 most = warp_max(max(where.runs[0], where.runs[1]));
#pragma unroll 1
    for (i32 first = 0; first < most; first += at_once) {
      RunWeight found[2][at_once];
      uint4 chunks[2][at_once][lane_chunks];
#pragma unroll
      for (i32 i = 0; i < 2 * at_once; ++i) {
        const i32 which = i % 2, run = first + i / 2;
        const bool exists = run < where.runs[which];
        const i64 index = where.partial(which) + run * args_.plan.heads;
        found[which][i / 2] = exists ? args_.run_weights[index] : RunWeight{{-infinity(), 0}, 0};
#pragma unroll
        for (i32 chunk = 0; chunk < lane_chunks; ++chunk) {
          chunks[which][i / 2][chunk] = exists ? mine_of(index)[chunk * QuadLayout::row_lanes] : uint4{};
        }
      }
#pragma unroll
      for (i32 which = 0; which < 2; ++which) add_to_row(which, found[which], chunks[which], weights.of[which], values);
    }
  }

 private:
  MASKL_INLINE uint4* row_at(i64 index) const { return static_cast<uint4*>(args_.run_values) + index * row_chunks; }
  MASKL_INLINE uint4* mine_of(i64 index) const { return row_at(index) + lane_index() % QuadLayout::row_lanes; }

  template <i32 runs>
  static MASKL_INLINE void add_to_row(i32 which, const RunWeight (&found)[runs],
                                      const uint4 (&chunks)[runs][lane_chunks], PartialWeight& weight,
                                      float (&values)[count]) {
    float top = weight.top;
#pragma unroll
    for (const RunWeight& each : found) top = fmaxf(top, each.weight.top);
    const float own = Partial{weight}.factor_for(top);
    weight = {top, weight.total * own};
#pragma unroll
    for (i32 bit = 0; bit < count / 2; ++bit) values[accumulator_of(which, bit)] *= own;
#pragma unroll
    for (i32 run = 0; run < runs; ++run) {
      const float share = Partial{found[run].weight}.factor_for(top);
      const float factor = share * found[run].unit;
      weight.total += found[run].weight.total * share;
#pragma unroll
      for (i32 pair = 0; pair < count / 4; ++pair) {
        const uint4& four = chunks[run][pair / 4];
        const u32 words[4] = {four.x, four.y, four.z, four.w};
        const float2 two = unpack<F16>(words[pair % 4]);
        values[accumulator_of(which, 2 * pair)] += two.x * factor;
        values[accumulator_of(which, 2 * pair + 1)] += two.y * factor;
      }
    }
  }

  const KeyMajorArguments& args_;
};

}  // namespace maskl::device
