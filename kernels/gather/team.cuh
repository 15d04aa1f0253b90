// Decoding where there is about one list for each SM. A block's warps share out a list's steps, and add up their
// results in shared memory, so that no second kernel has to.
#pragma once

#include "gather/portable.cuh"

namespace maskl::device {

template <class Config>
struct TeamMember : Config {
  static constexpr i32 warps = 1;
};

template <class Config>
union alignas(slab_row_bytes) MemberStorage {
  GatherStorage<Config> steps;
  struct {
    RowWeights weights[warp_size];
    float4 values[padded_columns(Config::value_part, sizeof(typename Config::Stored)) / 8][warp_size];
  } result;
};

/// A block for each row tile of each list.
template <class Team, class Lists, class Score>
MASKL_INLINE void team_kernel(const GatherArguments& args, const typename Lists::Data& mask,
                              const typename Score::Data& score) {
  using Config = TeamMember<Team>;
  auto& members = dynamic_shared<MemberStorage<Config>[Team::warps], Team::shared_bytes>();
  let_next_kernel_start();
  Segment segment;
  if (!Segments<Config>(args).next(segment)) return;
  const i32 warp = warp_index(), lane = lane_index();
  const i32 each = ceil_div(segment.steps, Team::warps);
  segment.first_step = min(warp * each, segment.steps);
  KeyFinder<Config, Lists> finder(args, mask, segment, 0);
  const SegmentRows<Lists> where(args.plan, segment, 0);
  const GatheredRows<Config, Score, SegmentRows<Lists>> rows(args, score, where);
  GatheredSums<Config> sums;
  sums.attend(args, members[warp].steps, finder, rows, min(each, segment.steps - segment.first_step),
              args.is_streamed ? Eviction::first : Eviction::normal);

  auto& out = sums.out[0];
  constexpr i32 fours = sizeof(out) / sizeof(float4);
  const RowWeights mine = rows.weights_of(sums.softmax);
  __syncwarp();
  members[warp].result.weights[lane] = mine;
#pragma unroll
  for (i32 i = 0; i < fours; ++i) {
    members[warp].result.values[i][lane] = {out[4 * i], out[4 * i + 1], out[4 * i + 2], out[4 * i + 3]};
    out[4 * i] = out[4 * i + 1] = out[4 * i + 2] = out[4 * i + 3] = 0;
  }
  __syncthreads();
  if (warp != 0) return;

  RowWeights all{{{-infinity(), 0}, {-infinity(), 0}}};
#pragma unroll
  for (i32 i = 0; i < 2 * Team::warps; ++i) {
    all.of[i % 2].top = fmaxf(all.of[i % 2].top, members[i / 2].result.weights[lane].of[i % 2].top);
  }
#pragma unroll 2
  for (const auto& member : members) {
    float factors[2];
#pragma unroll
    for (i32 which = 0; which < 2; ++which) {
      const Partial part{member.result.weights[lane].of[which]};
      factors[which] = part.factor_for(all.of[which].top);
      all.of[which].total += part.weight.total * factors[which];
    }
#pragma unroll
    for (i32 i = 0; i < fours; ++i) {
      const float4 four = member.result.values[i][lane];
      out[4 * i] += four.x * factors[0], out[4 * i + 1] += four.y * factors[0];
      out[4 * i + 2] += four.z * factors[1], out[4 * i + 3] += four.w * factors[1];
    }
  }
  rows.template store<widens_in_pairs<Config>, may_drop_pairs<Lists>>(all, out, 0, Config::value_dim);
}

}  // namespace maskl::device
