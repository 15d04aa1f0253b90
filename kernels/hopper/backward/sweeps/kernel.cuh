// A backward kernel for sm_90a that computes the scores again for dQ, and at wide dims again for dV, instead of summing
// dQ in device memory. L2 adds about 2.6 TB/s, which is too little where a block can hold only 64 keys.
#pragma once

#include "hopper/backward/sweeps/consumer.cuh"
#include "hopper/backward/sweeps/loader.cuh"
#include "hopper/backward/sweeps/scheduler.cuh"

namespace maskl::device {

template <class Config>
struct SweepTeams {
  SweepStorage<Config> of[SweepStorage<Config>::teams];

  MASKL_INLINE void init() {
    for (SweepStorage<Config>& team : of) team.init();
  }
};

template <class Config, class Mask, class Score>
MASKL_INLINE void backward_kernel(const BackwardArguments& args, const typename Mask::Data& mask,
                                  const typename Score::Data& score) {
  using Shared = SweepStorage<Config>;
  auto& teams = initialised_storage<SweepTeams<Config>, Config::shared_bytes>().of;
  const u32 warp = warp_index();
  if (args.parts > 1) let_next_kernel_start();
  wait_for_previous_kernel();
  if (warp < warpgroup_warps) {
    shrink_registers<40>();
    const u32 team = warp / 2;
    if (team >= Shared::teams) return;
    if (warp % 2 == 0) {
      SweepScheduler<Config>(args, teams[team % Shared::teams]).run(team);
    } else {
      SweepLoader<Config>(args, teams[team % Shared::teams]).run();
    }
  } else {
    grow_registers<232>();
    const u32 consumer = warp - warpgroup_warps;
    const u32 team = consumer / Shared::warps % Shared::teams;
    SweepConsumer<Config, Mask, Score>(args, mask, score, teams[team], team, consumer % Shared::warps).run();
  }
}

}  // namespace maskl::device
