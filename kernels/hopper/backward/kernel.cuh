// The backward kernel for sm_90a, over the transposed plan. Besides the roles that the forward kernel's warps have, it
// has a fencer and a passer.
#pragma once

#include "hopper/backward/deep_consumer.cuh"
#include "hopper/backward/loader.cuh"
#include "hopper/backward/narrow_consumer.cuh"
#include "hopper/backward/scheduler.cuh"
#include "hopper/backward/wide_consumer.cuh"

namespace maskl::device {

/// The tensor cores may read what consumers wrote only after a fence, which takes hundreds of cycles while shared
/// memory is this busy. Any thread in between can make it, so this warp does.
template <class Shared>
MASKL_INLINE void run_fencer(Shared& shared) {
  for (u32 number = 0;; ++number) {
    shared.scores_written[number % 2].wait(number / 2 % 2);
    if (shared.stream.tile(number).is(Tile::stop)) return;
    fence_for_async_units();
    __syncwarp();
    if (elected()) shared.scores_shared.filled[number % 2].arrive();
  }
}

template <class Config, class Mask, class Score>
MASKL_INLINE void backward_kernel(const BackwardArguments& args, const typename Mask::Data& mask,
                                  const typename Score::Data& score) {
  using Shared = BackwardStorage<Config>;
  const bool has_rival = Config::plan_may_pick_turns && args.most_steps_with_turns != 0;
  if (has_rival && RowSample(args).allows_turns() != Config::takes_turns) {
    let_next_kernel_start();
    return wait_for_previous_kernel();
  }
  Shared& shared = initialised_storage<Shared, Config::shared_bytes>();
  const i32 warp = warp_index();
  if (args.parts > 1 || (has_rival && Config::takes_turns)) let_next_kernel_start();
  wait_for_previous_kernel();
  if (warp < warpgroup_warps) {
    shrink_registers<40>();
    if (warp == 0) {
      BackwardScheduler<decltype(shared.stream), Shared::step_queries, Config::halves_items>(args, shared.stream).run();
    } else if (warp == 1) {
      BackwardLoader<Config, Score>(args, score, shared).run();
    } else if (warp == 2 && !Shared::is_wide) {
      run_fencer(shared);
    } else if (warp == 3 && Config::takes_turns) {
      run_passer(shared);
    }
  } else {
    grow_registers<232>();
    if constexpr (Shared::is_wide) {
      WideConsumer<Config, Mask, Score>(args, mask, score, shared, warp - warpgroup_warps).run();
    } else if constexpr (Shared::is_deep) {
      DeepConsumer<Config, Mask, Score>(args, mask, score, shared, warp - warpgroup_warps).run();
    } else {
      NarrowConsumer<Config, Mask, Score>(args, mask, score, shared, warp - warpgroup_warps).run();
    }
  }
}

}  // namespace maskl::device
